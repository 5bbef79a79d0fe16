import sys

from fuelcpu.check import main

sys.exit(main())
