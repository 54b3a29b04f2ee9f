from normfuse.formats.saved_module import register_old_names

register_old_names()
