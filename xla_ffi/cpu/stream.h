// Reduces narrow rows in one pass over the updates, in position order, without a sort.
#pragma once

#include "core/calls.h"
#include "cpu/pool.h"

namespace jaxkern::cpu {

// Takes a call with one batch entry and rows of at most tuning::cpu::kStreamRow elements, and
// updates `out` in place. Returns false, having done nothing, if an ordered sum is sparse or would
// need more scratch than the call has.
bool reduce_narrow_rows(const Pool& pool, const ScatterCall& call);

}  // namespace jaxkern::cpu
