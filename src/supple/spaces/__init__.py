"""An environment's spaces: their description, their observation groups, and the map to actions."""

from supple.spaces.actions import ActionMap
from supple.spaces.description import Spaces
from supple.spaces.groups import Group, Groups

__all__ = ["ActionMap", "Group", "Groups", "Spaces"]
