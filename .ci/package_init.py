"""The installed scripts. Each says `import common`, which must mean ours and not another package's."""

import sys

from . import common

sys.modules["common"] = common
