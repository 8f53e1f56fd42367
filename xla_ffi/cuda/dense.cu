#include "cuda/warp_copy.cuh"

namespace jaxkern::cuda {
namespace {

// Threads take 16-byte words of the flat output. One that is not wholly inside a batch entry goes
// byte by byte.
__global__ __launch_bounds__(kThreads) void fill_words(FillCall call, Divider entry_bytes) {
  u32 size = call.element_size;
  u64 total = call.batch * entry_bytes.divisor();
  bool aligned = reinterpret_cast<u64>(call.out) % 16 == 0;
  u8* out = static_cast<u8*>(call.out);
  auto* values = static_cast<const u8*>(call.values);
  uint4 word = splat<uint4>(values, size);
  JK_UNROLL
  for (int u = 0; u < kFillWords; ++u) {
    u64 start = item_index<kFillWords>(u) * 16;
    if (start >= total) return;
    Division d = call.batch == 1 ? Division{0, start} : entry_bytes(start);
    if (aligned && d.remainder + 16 <= entry_bytes.divisor()) {
      if (call.batch != 1 && values) word = splat<uint4>(values + d.quotient * size, size);
      store_word(out + start, word);
      continue;
    }
    for (u64 i = start; i < lesser(start + 16, total); ++i) {
      out[i] = values ? values[d.quotient * size + (i & (size - 1))] : 0;
      if (++d.remainder == entry_bytes.divisor()) d = {d.quotient + 1, 0};
    }
  }
}

// Short rows: a thread per 16 bytes of a row.
template <class T>
__global__ __launch_bounds__(kThreads) void copy2d_words(Copy2dCall call, Divider pieces,
                                                         Divider rows) {
  constexpr u64 kCount = 16 / sizeof(T);
  Division piece = pieces(thread_index()), line = rows(piece.quotient);
  if (line.quotient >= call.batch) return;
  Copy2dCall::Row row = call.row(line.quotient, line.remainder);
  u64 start = piece.remainder * kCount;
  if (start >= row.count) return;
  T* to = static_cast<T*>(call.out) + row.to + start;
  const T* from = static_cast<const T*>(call.src) + row.from + start;
  u32 count = lesser(row.count - start, kCount);
  if (count == kCount && (reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from)) % 16 == 0) {
    return store_word(to, load_word<uint4>(from));
  }
  T values[kCount];
  JK_UNROLL
  for (u32 i = 0; i < kCount; ++i) values[i] = from[lesser(i, count - 1)];
  JK_UNROLL
  for (u32 i = 0; i < kCount; ++i) {
    if (i < count) to[i] = values[i];
  }
}

// Long rows: a warp per piece of a row.
__global__ __launch_bounds__(kThreads) void copy2d_pieces(Copy2dCall call, Divider pieces,
                                                          Divider rows) {
  Division piece = pieces(thread_index() / kWarp), line = rows(piece.quotient);
  if (line.quotient >= call.batch) return;
  Copy2dCall::Row row = call.row(line.quotient, line.remainder);
  u64 size = call.element_size, start = piece.remainder * kWarpPieceBytes;
  if (start >= row.count * size) return;
  warp_copy(static_cast<u8*>(call.out) + row.to * size + start,
            static_cast<const u8*>(call.src) + row.from * size + start,
            lesser(row.count * size - start, u64{kWarpPieceBytes}));
}

struct Cell {
  u64 row, column;
};

// Which of the `count` elements from `cell` on are kept. They may cross rows.
JK_DEVICE u32 kept_bits(const TriCall& call, u64 b, Cell cell, u32 count) {
  u32 bits = 0;
  for (u32 done = 0, here; done < count; done += here) {
    here = lesser<u64>(count - done, call.cols - cell.column);
    Interval kept = call.kept(b, cell.row);
    u32 low = clamp<i64>(kept.begin - i64(cell.column), 0, here);
    u32 high = clamp<i64>(kept.end - i64(cell.column), 0, here);
    bits |= ((1u << high) - (1u << low)) << done;
    cell = {cell.row + 1 == call.rows ? 0 : cell.row + 1, 0};
  }
  return bits;
}

struct TriShape {
  Divider cols, rows, entry;
  u64 elements;
  Cell step;  // From one of a thread's vectors to its next.
};

// Threads take vectors of the flat array, which may cross rows but not batch entries. A vector with
// nothing to keep is not read.
template <class T, int kCount>
__global__ __launch_bounds__(kThreads) void tri_vectors(TriCall call, TriShape shape) {
  using Word = Vector<T, kCount>;
  constexpr u32 kAll = (1u << kCount) - 1;
  const T* x = static_cast<const T*>(call.x);
  T* out = static_cast<T*>(call.out);
  u64 first = item_index<kTriInFlight>(0) * kCount;
  auto entry_of = [&](u64 i) {
    return call.batch == 1 ? 0 : shape.entry(lesser(i, shape.elements - 1)).quotient;
  };
  Division line = shape.cols(first);
  Cell cell{shape.rows(line.quotient).remainder, line.remainder};
  i64 k = call.k[0];
  u32 keep[kTriInFlight];
  Word word[kTriInFlight];
  JK_UNROLL
  for (int u = 0; u < kTriInFlight; ++u) {
    u64 start = first + u * kThreads * kCount, b = entry_of(start);
    if (call.batch != 1) k = call.k[b];
    // How many elements from here on lie left of the split.
    i64 left = i64(cell.row - cell.column) + k + !call.upper;
    if (cell.column + kCount <= call.cols && (left <= 0 || left >= kCount)) {
      keep[u] = (left > 0) != call.upper ? kAll : 0;
    } else {
      keep[u] = kept_bits(call, b, cell, kCount);
    }
    word[u] = load_word_if<Word>(keep[u] != 0 && start + kCount <= shape.elements, x + start);
    cell = {cell.row + shape.step.row, cell.column + shape.step.column};
    if (cell.column >= call.cols) cell = {cell.row + 1, cell.column - call.cols};
    if (cell.row >= call.rows) cell.row -= call.rows;
  }
  JK_UNROLL
  for (int u = 0; u < kTriInFlight; ++u) {
    u64 start = first + u * kThreads * kCount;
    if (start + kCount > shape.elements) {
      for (u64 i = start; i < shape.elements; ++i) {
        out[i] =
            keep[u] >> (i - start) & 1 ? x[i] : static_cast<const T*>(call.fill)[call.batch - 1];
      }
      return;
    }
    if (keep[u] != kAll) {
      T fill = static_cast<const T*>(call.fill)[entry_of(start)];
      Word filled;
      JK_UNROLL
      for (int i = 0; i < kCount; ++i) filled.at[i] = fill;
      if (keep[u] != 0) {
        JK_UNROLL
        for (int i = 0; i < kCount; ++i) filled.at[i] = keep[u] >> i & 1 ? word[u].at[i] : fill;
      }
      word[u] = filled;
    }
    store_word(out + start, word[u]);
  }
}

}  // namespace

void run(Stream stream, const FillCall& call) {
  u64 bytes = call.elements * call.element_size;
  launch(stream, fill_words, Grid::covering(ceil_div(call.batch * bytes, 16), kFillWords), call,
         Divider(bytes));
}

void run(Stream stream, const Copy2dCall& call) {
  u64 size = call.element_size, lines = call.batch * call.rows, row_bytes = call.cols * size;
  copy(stream, call.out, call.dst, call.batch * call.to.elements * size);
  u32 word = common_word(row_bytes, call.to.base * size, call.to.stride * size,
                         call.from.base * size, call.from.stride * size);
  if (row_bytes >= kWarpRowWords * lesser(word, 8u)) {
    u64 pieces = ceil_div(row_bytes, kWarpPieceBytes);
    return launch(stream, copy2d_pieces, Grid::covering(lines * pieces * kWarp), call,
                  Divider(pieces), Divider(call.rows));
  }
  with_word(size, [&](auto tag) {
    u64 pieces = ceil_div(row_bytes, 16);
    launch(stream, copy2d_words<typename decltype(tag)::type>, Grid::covering(lines * pieces), call,
           Divider(pieces), Divider(call.rows));
  });
}

void run(Stream stream, const TriCall& call) {
  u64 entry = call.outer * call.rows * call.cols, elements = call.batch * entry;
  if (elements == 0) return;
  bool vectors =
      common_word(call.x, call.out, call.batch == 1 ? 0 : entry * call.element_size) == 16;
  with_word(call.element_size, [&](auto tag) {
    using T = typename decltype(tag)::type;
    constexpr int kCount = 16 / sizeof(T);
    u64 count = vectors ? kCount : 1, step = kThreads * count;
    TriShape shape{Divider(call.cols),
                   Divider(call.rows),
                   Divider(entry),
                   elements,
                   {step / call.cols % call.rows, step % call.cols}};
    launch(stream, vectors ? tri_vectors<T, kCount> : tri_vectors<T, 1>,
           Grid::covering(ceil_div(elements, count), kTriInFlight), call, shape);
  });
}

}  // namespace jaxkern::cuda
