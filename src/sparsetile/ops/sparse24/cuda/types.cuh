// A macro that names a type holds one of these. The order is that of `_TYPES` in launch.py.
#pragma once

#define F16 0
#define B16 1
#define F32 2
#define S32 3
#define S8 4
#define E4M3 5
