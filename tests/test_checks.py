"""Mistakes in a plugin are refused when it loads, by a message that names the plugin and the hook."""

import pytest

import c10dplug
from c10dplug import PluginError, hookimpl
from c10dplug.loading.plugin import Plugin
from recording import plugin_of


class Good:
    @hookimpl
    def all_gather(self, output, input): ...


class Polling(Good):
    @hookimpl
    def poll(self, handle): ...


class Unmarked(Good):
    def poll(self): ...


def with_members(**members):
    return plugin_of(type("Communicator", (Good,), members))


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (with_members(all_reduce=hookimpl(lambda self, tensor, op="SUM": 0)), "all_reduce.*op, which has a default"),
        (with_members(all_reduce=hookimpl(lambda self, tensor, *, op: 0)), "all_reduce.*op, which is keyword-only"),
        (with_members(all_reduce=hookimpl(lambda self, tensor: 0)), "all_reduce leaves out op"),
        (with_members(all_reduce=hookimpl(lambda self, data, op: 0)), "all_reduce has the unknown parameter data"),
        (with_members(all_gather=lambda self, output, input: 0), "all_gather .* lacks @hookimpl"),
        (with_members(allreduce=hookimpl(lambda self, tensor, op: 0)), "unknown hook allreduce; did you mean all_red"),
        (with_members(send=hookimpl(lambda self, tensor, peer: 0)), "send and recv come together"),
        (with_members(barrier=hookimpl(wrapper=True)(lambda self: (yield))), "barrier must not be marked wrapper"),
        (plugin_of(object), "needs the hook all_gather, or send and recv"),
        (plugin_of(Good, spec_version=3), "version 3 of the hook specification"),
        (plugin_of(Good, collectives_in_flight=2), "blocks, so it cannot have 2 collectives"),
        (plugin_of(Good, collectives_in_flight=0), "collectives_in_flight is 0"),
        (plugin_of(Good, connects_lazily=True), "connects_lazily is for a device with streams"),
        (plugin_of(Good, sharing_variables={"HOST": 1}), "not a mapping of strings"),
        (plugin_of(Polling), "poll is for handles"),
        (plugin_of(Unmarked, blocking=False), "poll is named like a hook but lacks @hookimpl"),
        (plugin_of(Good, interruptible=True), "interruptible without the hook abort"),
        (plugin_of(Good, max_count=2e9), "max_count is 2000000000.0, not a whole number"),
        (plugin_of(Good, alignment=48), "not a power of two"),
        (plugin_of(Good, max_tag=7), "max_tag needs tags=True"),
        (plugin_of(Good, variables="FI_"), "not a list"),
        (plugin_of(Good, single_thread=True), "not 'communicator' or 'process'"),
        (plugin_of(Good, single_thread="process", thread_safe=True), "excludes streams and thread_"),
        (plugin_of(Good, tags=True), "tags without the hooks send and recv"),
        (plugin_of(Good, reduce_ops=("sum",)), "members of c10dplug.ReduceOp"),
        (object(), "lacks the hook describe_backend"),
    ],
)
def test_mistake_is_named(plugin, message):
    with pytest.raises(PluginError, match=f"plugin 'acme'.*{message}"):
        Plugin("acme", plugin)


def test_hook_that_returns_none_needs_blocking():
    class Communicator:
        @hookimpl
        def all_gather(self, output, input) -> None: ...

    with pytest.raises(PluginError, match="all_gather returns None; return a Handle"):
        Plugin("acme", plugin_of(Communicator, blocking=False))


@pytest.mark.parametrize("version", [1, 2])
def test_either_version_has_every_hook_and_field(version):
    plugin = plugin_of(Polling, spec_version=version, blocking=False, collectives_in_flight=2)
    assert Plugin("acme", plugin).variants[0].hooks == {"all_gather", "poll"}


def test_properties_are_not_evaluated():
    plugin = plugin_of(Good)
    type(plugin).device_count = property(lambda self: pytest.fail("evaluated"))
    assert Plugin("acme", plugin).variants[0].hooks == {"all_gather"}


@pytest.mark.parametrize(("name", "message"), [("gloo", "taken by torch"), ("plug-gloo", "taken"), ("A b", "no back")])
def test_bad_name(name, message):
    with pytest.raises(PluginError, match=message):
        c10dplug.register_plugin(name, plugin_of(Good))


def test_public_names_resolve():
    assert all(getattr(c10dplug, name) is not None for name in c10dplug.__all__)
