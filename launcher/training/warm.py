"""Importing this does once, in the forkserver, what would cost every rank half a second."""

from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from launcher.plugin import installed_plugins

get_checkpoint_conversion_mapping("llama")
for _plugin in installed_plugins().values():
    for _module in _plugin.preload:
        import_module(_module)
# The modules stay imported, but a plugin may be installed before the next rank starts.
installed_plugins.cache_clear()
