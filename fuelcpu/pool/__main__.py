import sys

from fuelcpu.pool import main

sys.exit(main())
