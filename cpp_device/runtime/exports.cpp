// What Python calls through ctypes.
#include <chrono>
#include <future>

#include "runtime/runtime.h"

extern "C" {

int demoDeviceCount() { return demo::device_count(); }
int demoCurrentDevice() { return demo::current_device(); }
int demoIsOpen(int device) { return demo::is_open(device); }
int demoInBadFork() { return demo::in_bad_fork(); }
long demoHostWaits() { return demo::host_waits(); }

void demoLaunchHostFunction(demo::Stream* stream, void (*function)()) { demo::launch(stream, function); }

// Stops the stream until `demoRelease` gets the result, or for `seconds` at most.
std::promise<void>* demoHold(demo::Stream* stream, double seconds) {
  auto* hold = new std::promise<void>;
  demo::launch(stream, [released = hold->get_future().share(), seconds] {
    released.wait_for(std::chrono::duration<double>(seconds));
  });
  return hold;
}

void demoRelease(std::promise<void>* hold) {
  hold->set_value();
  delete hold;
}

}  // extern "C"
