"""What is run."""

#: The Python for each torch. The oldest of each go together, and so do the newest.
PYTHONS = {
    "2.8": "3.10",
    "2.9": "3.10",
    "2.10": "3.13",
    "2.11": "3.12",
    "2.12": "3.12",
    "2.13": "3.11",
    "2.14": "3.13",
    "2.15": "3.14",
    "2.16": "3.14",
}

#: The tests of the bridge, of its patches, and of what else depends on the release of torch or of Python.
CORE = (
    "tests/test_changed_torch.py",
    "tests/test_discovery.py",
    "tests/test_elastic.py",
    "tests/test_frames.py",
    "tests/test_functional.py",
    "tests/test_in_flight.py",
    "tests/test_other_groups.py",
    "tests/test_overloads.py",
    "tests/test_patches.py",
    "tests/test_private_state.py",
    "tests/test_repeats.py::test_every_form_goes_by_its_plan",
    "tests/test_replace.py::test_a_program_runs_on_the_plugin_and_sees_the_name_that_it_gave[gloo]",
    "tests/test_signals.py::test_a_backward_pass_that_fails_loses_no_signal",
    "tests/test_signals.py::test_asyncio_hears_a_signal_of_a_backward_pass_once",
    "tests/test_signals.py::test_ctrl_c_during_backward_leaves_ddp_usable[plug-gloo]",
    "tests/test_signals.py::test_no_instant_of_an_interrupt_strands_an_operation",
    "tests/test_signals.py::test_the_guards_do_not_show",
    "tests/test_tools.py",
    "plugins/gloo/tests/test_gloo.py",
)

BACKENDS = ("plug-gloo", "plug-shm")
STEPS = ("tests", *BACKENDS)
RANKS = 2
