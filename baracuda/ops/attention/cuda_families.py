NAMES = ("plain", "mma", "hopper")
