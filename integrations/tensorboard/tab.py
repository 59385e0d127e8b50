"""TensorBoard's entry point. An import error here would stop TensorBoard, so it imports next to nothing."""

import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    TBLoader = object
else:
    try:
        from tensorboard.plugins.base_plugin import TBLoader
    except ImportError:  # TensorBoard is not installed, so something else is importing this module.
        TBLoader = object

PLUGIN_NAME = "scaleguard"


class TabLoader(TBLoader):
    """Loads the tab, or says in one line why TensorBoard goes without it."""

    def load(self, context: Any) -> object | None:
        try:
            from .plugin import Tab

            return Tab(context)
        except Exception as error:
            logging.getLogger("scaleguard").warning(
                "The scaleguard tab is off: %s: %s", type(error).__name__, error
            )
            return None
