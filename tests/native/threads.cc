// Runs every CPU kernel on one thread and on eight, for ThreadSanitizer, and compares the bytes.
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

#include "cpu/kernels.h"

namespace jaxkern {
namespace {

constexpr u64 kCount = 150'000, kOutWords = 4'000'000;
constexpr Element kF32{Kind::kFloat, 4};

int failures = 0;

// `make` builds a call that writes to the given words.
template <class Make>
void compare(const char* name, Make make) {
  std::vector<u32> results[2];
  std::vector<char> scratch(64 << 20);
  for (int parallel : {0, 1}) {
    std::vector<std::thread> helpers;
    results[parallel].resize(kOutWords);
    cpu::Pool pool(parallel ? 8 : 1, [&](cpu::Pool::Task task) { helpers.emplace_back(task); });
    cpu::run(pool, make(results[parallel].data(), Scratch(scratch.data(), scratch.size())));
    for (std::thread& helper : helpers) helper.join();
  }
  if (results[0] == results[1] && results[0] != std::vector<u32>(kOutWords)) return;
  std::printf("%s wrote nothing, or depends on the number of threads\n", name);
  ++failures;
}

void compare_all() {
  std::mt19937 random;
  std::vector<float> values(kCount * 16);
  std::vector<u32> ids(kCount * 2);
  for (float& value : values) value = float(random() % 1000) / 7 * (random() % 3);
  for (u32& id : ids) id = random() % 2 ? 5 : random() % 1100;
  const float* x = values.data();
  auto into = [&](u64 length) { return Indices::into(ids.data(), 4, true, length); };
  const u32 zero = 0;
  Offsets origin{&zero, false, true, false};

  for (u64 batch : {1, 50}) {
    u64 count = kCount / batch;
    compare("nonzero", [&](u32* out, Scratch scratch) {
      return NonzeroCall{x, kF32,  batch, count * 8,   count * 8, 1,      {count * 8},
                         4, &zero, false, out + batch, out,       scratch};
    });
    compare("gather", [&](u32* out, Scratch) {
      return GatherCall{{batch, 1, 1000, count, 1, 16}, 4, x, into(1000), &zero, out};
    });
    compare("group", [&](u32* out, Scratch scratch) {
      return GroupCall{batch, count, 1000, into(1000), out, scratch};
    });
    auto scatter = [&](u32* out, Scratch scratch, Op op, u64 outer, u64 row) {
      ScatterCall call{};
      call.extents = {batch, outer, 1000, count, 1, row};
      call.element = kF32;
      call.op = op;
      call.fresh = call.deterministic = true;
      call.init = &zero;
      call.indices = into(1000);
      call.updates = x;
      call.out = out;
      call.plane_rows = 1000;
      call.scratch = scratch;
      return call;
    };
    for (Op op : {Op::kAdd, Op::kMax, Op::kSet}) {
      for (u64 row : {1, 3, 16}) {
        compare("scatter", [&](u32* out, Scratch scratch) {
          return scatter(out, scratch, op, 16 / row, row);
        });
      }
    }
    compare("softmax", [&](u32* out, Scratch scratch) {
      return SoftmaxCall{scatter(out, scratch, Op::kLogSumExp, 1, 8), false, out + 1'000'000};
    });
    compare("fill", [&](u32* out, Scratch) { return FillCall{4, batch, count * 16, x + 1, out}; });
    compare("tri", [&](u32* out, Scratch) {
      return TriCall{4, 1, batch, count, 16, false, origin, x, &zero, out};
    });
    compare("copy2d", [&](u32* out, Scratch) {
      Window to{i64(count * 16), 1, 16, origin}, from{i64(count * 16), 0, 9, origin};
      return Copy2dCall{4, batch, count, 9, to, from, true, x, x, out};
    });
  }
  compare("edge_dot", [&](u32* out, Scratch) {
    return EdgeDotCall{kF32, kCount, 1, 2, 20, x, x, into(1000), into(1000).from(kCount), out};
  });
}

}  // namespace
}  // namespace jaxkern

int main() {
  jaxkern::compare_all();
  std::printf("threads: %d comparisons failed\n", jaxkern::failures);
  return jaxkern::failures != 0;
}
