// The frame that a frame-evaluation hook is given. Both kinds have f_code and f_globals.
#pragma once

#include "bindings/bindings.h"

#if PY_VERSION_HEX < 0x030B0000
#include <frameobject.h>
using InterpreterFrame = PyFrameObject;
#elif PY_VERSION_HEX < 0x030C0000
// 3.11 has no public way into it. Its layout is the same in every release of that version.
#include <internal/pycore_frame.h>
using InterpreterFrame = _PyInterpreterFrame;
#endif
