"""Nodes that are as bare, and as far from the driver, as Azure's. The plain emulator loads none of this."""
