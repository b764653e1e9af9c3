"""Pictures and sound, from files as people save them."""
