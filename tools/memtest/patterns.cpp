#include "tools/memtest/patterns.h"

#include <array>
#include <thread>

namespace fargpu::tools::memtest {
namespace {

constexpr unsigned kInversionsInBurst = 16;

Pattern complement(Pattern pattern) {
  pattern.flip = ~pattern.flip;
  return pattern;
}

// Odd rounds take the complement, so that each bit holds both values.
Pattern by_turns(const Round& round, Pattern pattern) { return round.number % 2 == 0 ? pattern : complement(pattern); }

void write_then_check(const Bench& bench, Pattern pattern, Selection selection = {}) {
  bench.fill(bench.all(), pattern, selection);
  bench.check(bench.all(), pattern, selection);
}

// A write that disturbs a neighbour shows on the way up, or on the way down.
void move_inversions(const Bench& bench, Pattern pattern, unsigned times = 1) {
  bench.fill(bench.all(), pattern);
  for (unsigned i = 0; i < times; ++i) {
    bench.invert(pattern, false);
    bench.invert(complement(pattern), true);
  }
  bench.check(bench.all(), pattern);
}

// Two words that differ in one address bit hold different values, so a dead address line makes one overwrite the other.
void walk_address_bit(const Round& round) {
  write_then_check(round.bench, by_turns(round, {Pattern::kRandom}), {Selection::kAddressBits});
}

void move_block(const Round& round) {
  const Bench& bench = round.bench;
  const Pattern pattern{Pattern::kRandom, round.random};
  const Span source = bench.half(round.number % 2);
  const Span target = bench.half(1 - round.number % 2);
  bench.fill(source, pattern);
  bench.move(source, target);
  // The source first: a bad word there has been copied, and its own address should lead the report.
  bench.check(source, pattern);
  bench.check(target, pattern);
}

// Writing all the other words twice pushes the chosen ones out of the caches.
void modulo(const Round& round) {
  const Bench& bench = round.bench;
  const Pattern pattern = by_turns(round, {Pattern::kConstant, round.random});
  const Selection chosen{Selection::kResidue, round.number / 2};
  bench.fill(bench.all(), pattern, chosen);
  for (int i = 0; i < 2; ++i) bench.fill(bench.all(), complement(pattern), {Selection::kOtherResidues, chosen.residue});
  bench.check(bench.all(), pattern, chosen);
}

void fade(const Round& round) {
  const Pattern pattern = by_turns(round, {});
  round.bench.fill(round.bench.all(), pattern);
  round.bench.wait();
  std::this_thread::sleep_for(round.fade);
  round.bench.check(round.bench.all(), pattern);
}

constexpr std::array<Test, 11> kTests{{
    {"walking address bit", 2, walk_address_bit},
    {"own address", 2, [](const Round& r) { write_then_check(r.bench, by_turns(r, {Pattern::kOwnAddress})); }},
    {"moving inversions, ones and zeros", 1, [](const Round& r) { move_inversions(r.bench, {}); }},
    {"moving inversions, 8-bit", 8,
     [](const Round& r) { move_inversions(r.bench, {Pattern::kConstant, 0x01010101U << r.number}); }},
    {"moving inversions, 32-bit", 32, [](const Round& r) { move_inversions(r.bench, {Pattern::kWalking, r.number}); }},
    {"moving inversions, random", 4, [](const Round& r) { move_inversions(r.bench, {Pattern::kConstant, r.random}); }},
    {"block move", 8, move_block},
    {"random sequence", 4, [](const Round& r) { move_inversions(r.bench, {Pattern::kRandom, r.random}); }},
    {"modulo 20", 2 * kModulus, modulo},
    {"bit fade", 2, fade},
    {"stress", 2, [](const Round& r) { move_inversions(r.bench, {Pattern::kConstant, r.random}, kInversionsInBurst); }},
}};

}  // namespace

std::span<const Test> tests() { return kTests; }

}  // namespace fargpu::tools::memtest
