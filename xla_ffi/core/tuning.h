// The tuning constants, apart from how far some loops are unrolled. None of them changes a result.
// Grid sizes are not here: they follow from the device's properties.
#pragma once

#include "core/base.h"

namespace jaxkern::tuning {

// With more segments per position than this, a scatter visits positions rather than segments. The
// scratch formula in jaxkern/_backends/kernels.py relies on this being at most 4.
constexpr u64 kSparseSegments = 4;

namespace cuda {

constexpr int kThreads = 256;
constexpr int kMovesInFlight = 4;  // Words per thread in kernels that only move data.
constexpr int kTriInFlight = 2;
constexpr int kFillWords = 2;

constexpr int kReduceThreads = 128;
constexpr int kReduceBlocksPerSm = 8;
constexpr int kRowsInFlight = 4;
constexpr int kElementsInFlight = 8;  // Where rows are not a multiple of 16 bytes.
constexpr int kTotalBytesInFlight = 256;
constexpr int kTotalBlocksPerSm = 4;

// A block first lists its rows if each takes this many threads. Where it reads them from L2, or an
// element at a time, more blocks with fewer registers do better.
constexpr u64 kListedLanes = 4;
constexpr int kListedRowsInFlight = 6;
constexpr int kLeanBlocksPerSm = 12;
constexpr u64 kSlotsPerGroup = 3;
constexpr u64 kRowsPerGroup = 64;  // What a group of threads reads in its life, if runs are short.

constexpr u64 kArrangedEdges = 1 << 20;  // From here, sources are first copied into sorted order.

// A table that is read several times and does not fit a share of L2 is read a slab of columns at a
// time. The narrowest slab may take a larger share.
constexpr u64 kCachePercent = 45;
constexpr u64 kNarrowSlabCachePercent = 70;
constexpr u64 kSlabBytes = 128;

// A warp copies a row, in pieces, once it is this many times as long as its alignment.
constexpr u64 kWarpRowWords = 128;
constexpr u64 kWarpPieceBytes = 4096;

// A gather reads its table through shared memory up to this size.
constexpr u64 kStagedTableBytes = 48 << 10;
constexpr u64 kStagedMinPositions = 8192;

constexpr int kSortThreads = 512;
constexpr int kSortItems = 32;
constexpr u64 kSortOneBlock = 4096;
constexpr int kSortDigitBits = 10;  // The last digit may have one more.

// A block scatters into shared memory if rows are this narrow and there are this few segments, in
// all and per position. With too few blocks to fill the device, it does so only for small inputs.
constexpr u64 kResidentRow = 4;
constexpr u64 kResidentSegments = 24 << 10;
constexpr u64 kResidentSparsity = 8;
constexpr u64 kResidentPositions = 1 << 20;
constexpr u64 kResidentSmall = 1024;
constexpr int kResidentThreads = 512;
constexpr int kResidentBlocksPerSm = 3;  // Where order does not matter.
constexpr int kResidentItems = 17;
constexpr u32 kResidentListLength = 24;  // With a longer segment, the block sorts instead.
constexpr u32 kResidentCrowd = 3;        // The same, with more positions per segment.

// An ordered sum of up to this many bytes is one launch, if it needs few enough blocks.
constexpr u64 kSmallBytes = 8 << 20;
constexpr u64 kSmallBlocksPerSm = 3;
constexpr int kSmallThreads = 512;
constexpr int kSmallRowsInFlight = 8;
constexpr u64 kSmallSlabLanes = 8;
constexpr u64 kSmallMeanSegment = 2048;  // Longer segments are better shared between blocks.

// Narrow rows are summed in buckets from this many rows, and this many segments to a bucket. The
// number of buckets is prime, so that ids with a common stride use them all.
constexpr u64 kBucketRows = 1 << 19;
constexpr u64 kKeysPerBucket = 12;
constexpr u32 kBuckets = 2039;
constexpr u32 kMostPerBucket = 24;  // Rows of one tile, which has about four for each bucket.
constexpr u32 kBucketTileBytes = 78 << 10;
constexpr int kBucketWarps = 4;
constexpr int kBucketSteps = 5;

// Atomics beat sorting for rows this narrow, and for any input this small.
constexpr u64 kAtomicRowBytes = 32;
constexpr u64 kAtomicElements = 1 << 21;
constexpr u64 kPrivateTableBytes = 32 << 10;
constexpr u64 kPrivateReuse = 4;  // Updates per cell that make a private table pay.
constexpr u64 kPrivateBlocksPerSm = 8;

// One warp finds the nonzeros of a row up to this long. The scratch formula needs at least 2048.
constexpr u64 kNonzeroWarpRow = 2048;
constexpr u64 kNonzeroOneBlock = 72 << 10;  // Input bytes, and output entries.
constexpr u64 kNonzeroChunksPerSm = 12;
constexpr u64 kNonzeroWarpBytes = 8000;  // The least output for which a warp is started.
constexpr int kNonzeroDenseBits = 30;    // Of 64. With more, looping over them is slower.
constexpr u64 kNonzeroPaddingPerBlock = 8192;

}  // namespace cuda

namespace cpu {

constexpr u64 kTaskBytes = 128 << 10;  // Less work than this is not worth another thread.
constexpr u64 kTasksPerThread = 16;

// How far ahead loops ask for memory, and for how much of one row.
constexpr u64 kCacheLine = 64;
constexpr u64 kPrefetchRows = 16;
constexpr u64 kPrefetchCopies = 8;
constexpr u64 kPrefetchSegments = 8;
constexpr u64 kReadAheadBytes = 512;
constexpr u64 kWriteAheadBytes = 4096;
constexpr u64 kCachedBytes = 4 << 20;  // Updates larger than this are taken to be out of cache.
constexpr u64 kStretchBytes = 512;     // What a dense loop writes between two requests.

constexpr u64 kWindowRows = 512;  // Rows that are looked up at once.
constexpr u64 kTileBytes = 256;   // Accumulators that stay in registers.
constexpr u64 kSlabBytes = 2048;  // Accumulators of a long segment that advance together.
constexpr u64 kStreamRow = 4;     // Rows of up to this many elements are reduced without a sort.
constexpr u64 kPaddedReuse = 8;   // Updates per row that make a padded copy of the result pay.

constexpr int kSortDigitBits = 11;
constexpr u64 kSortBatch = 64;  // Places that a sort asks for before it writes to them.

}  // namespace cpu

}  // namespace jaxkern::tuning
