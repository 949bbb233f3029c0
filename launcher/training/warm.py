"""Importing this does once, in the forkserver, what would cost every rank half a second."""

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from launcher.plugin import installed_plugins

get_checkpoint_conversion_mapping("llama")
installed_plugins()
# The modules stay imported, but a plugin may be installed before the next rank starts.
installed_plugins.cache_clear()
