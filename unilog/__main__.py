import sys

from unilog.cli import main
from unilog.util.processes import import_path

sys.path[:] = import_path()  # ``python -m`` puts the working folder first, where an SDK would be looked for
main()
