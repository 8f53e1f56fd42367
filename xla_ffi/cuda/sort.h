// The one sort: stable, by segment, over all the batch entries of a call at once.
#pragma once

#include "cuda/kernels.h"

namespace jaxkern::cuda {

// Position n * shared + s of batch entry b has the key b * (segments + 1) + its segment, where
// padding counts as segment `segments`. So each entry keeps its own range of sorted positions.
struct SortRequest {
  Indices ids;
  u64 batch, positions, shared, segments;
  const u32* values;  // If not null, these are carried along instead of the positions.
  bool want_ranges;
  u32* plan;           // If not null, receives what a GroupCall does.
  const u32* only_if;  // If not null and zero on the device, the sort does nothing.
};

struct Sorted {
  const u32* keys;     // [batch, positions]
  const u32* payload;  // [batch, positions]: positions within the entry, or values.
  // [batch, segments], or null. An empty segment may start after it ends.
  const u32 *firsts, *ends;
};

// At least one position, and no more batch entries than batches_per_sort() allows. What
// is left of `results` serves as working space, and is free again afterwards.
Sorted sort(Stream stream, const SortRequest& request, Scratch& results);

}  // namespace jaxkern::cuda
