"""What people read: blocks of content, their renderers, and the report that is made of them."""
