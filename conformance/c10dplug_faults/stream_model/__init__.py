"""A model of a device with streams, and backends for it. It shows missing dependencies, and says nothing of hardware.

Importing this turns the simulated device of ``c10dplug-sim`` into one whose kernels are queued, and registers the
backend ``stream-model``: c10dplug's kit for native backends, over a backend that treats streams as NCCL does.
"""

from c10dplug import register_plugin
from c10dplug_faults.stream_model import backend, device

device.install()
register_plugin("stream-model", backend.Plugin(backend.Communicator))
