import sys

from fuelcpu.bench import main

sys.exit(main())
