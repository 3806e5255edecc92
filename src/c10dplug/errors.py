"""The framework's own errors. Failures in flight are torch's ``DistBackendError``."""


class PluginError(RuntimeError):
    """A plugin cannot be loaded, breaks the hook specification, or cannot run on this machine."""


class UnsupportedError(NotImplementedError):
    """The call needs a capability that the plugin does not claim. Nothing was sent, and the group stays usable."""
