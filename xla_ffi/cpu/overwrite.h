// Overwrites rows in position order, so that the last update of each stays.
#pragma once

#include "core/calls.h"
#include "cpu/pool.h"

namespace jaxkern::cpu {

// Takes a call with one batch entry, and updates `out` in place.
void overwrite_rows(const Pool& pool, const ScatterCall& call);

}  // namespace jaxkern::cpu
