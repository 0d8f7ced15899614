// Loading, scheduling, and every way in which a run can end.
#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "tests/emulator/ptx/test_device.h"

namespace fargpu::emulator::ptx {
namespace {

// The kernel's output has 12 bytes.
Outcome outcome_of(const std::string& body, const std::string& declarations = "", const Shape& shape = {}) {
  TestDevice device(kernel_with(body, declarations));
  return device.run("k", shape, device.allocate<int>(3));
}

std::string error_of(const std::string& source) {
  try {
    Program::parse(source);
  } catch (const SyntaxError& error) {
    return error.what();
  }
  return "";
}

TEST(PtxProgram, DescribesKernelsAndVariables) {
  const TestDevice device(std::string(kHeader) + R"(
      .const .align 8 .u16 grid[][3] = {{1}, {2, 3}};
      .global .attribute(.managed) .f32 ratio = 0.5;
      .entry k(.param .u8 a, .param .align 16 .b8 b[20], .param .u64 .ptr .global .align 64 c) .reqntid 4, 2 {
        .local .b32 scratch[5];
      })");
  EXPECT_EQ(device.program->target(), 75);
  const Kernel& kernel = device.program->kernels().at(0);
  EXPECT_EQ(kernel.parameters.at(1).offset, 16);
  EXPECT_EQ(kernel.parameters.at(2).offset, 40);
  EXPECT_EQ(kernel.local_bytes, 20);
  EXPECT_EQ(kernel.required_block, (Dim3{4, 2, 1}));
  const std::vector<Variable>& variables = device.program->variables();
  EXPECT_TRUE(variables.at(0).constant && variables.at(1).managed);
  EXPECT_EQ(variables[0].alignment, 8);
  const auto* grid = pointer_to<uint16_t>(device.variables[0]);
  EXPECT_EQ(std::vector(grid, grid + variables[0].size / 2), (std::vector<uint16_t>{1, 0, 0, 2, 3, 0}));
  EXPECT_EQ(*pointer_to<float>(device.variables[1]), 0.5);
}

TEST(PtxProgram, SyntaxErrorsNameTheLine) {
  for (const char* body :
       {"frobnicate r0;", "add.u32 r0, r1;", "add.u32 r0, r8, 1;", "add r0, r1, r2;", "bra nowhere;", "mov.u32 1, r0;",
        "ld.u32 r0, out;", "mov.u32 r0, 1/0;", "mov.u32 r0, 99999999999999999999;", "a: a:", "/* open", "\"open",
        "\x01", ".global .b8 v[1] = {1, 2};", ".local .b8 v[4000000000];", "ld.v2.u32 {r0}, [out];"}) {
    EXPECT_TRUE(error_of(kernel_with(body)).starts_with("PTX line 6: ")) << body << ": " << error_of(kernel_with(body));
  }
  EXPECT_EQ(error_of("not PTX"), "PTX line 1: expected '.version', found 'not'");
  EXPECT_NE(error_of(""), "");
  EXPECT_NE(error_of(kernel_with(std::string(100000, '{'))), "");
  EXPECT_NE(error_of(kernel_with("mov.u32 r0, " + std::string(100000, '('))), "");
}

TEST(PtxProgram, DamagedTextIsRefusedOrRunsSafely) {
  const std::string source = kernel_with(
      ".shared .b32 s [ 4 ] ; mov .b64 { r0 , r1 } , out ; setp .lt .and .s32 p0 | p1 , r0 , 3 , ! p2 ; @ p0 bra end ; "
      "ld .v2 .u32 { r2 , r3 } , [ out + 8 ] ; atom .shared .add .f32 r2 , [ s ] , 1.0 ; cvt .rzi .s16 .f64 h0 , d1 ; "
      "shfl .sync .up .b32 r0 , r1 , 1 , 0 , -1 ; bar .red .popc .u32 r0 , 0 , p0 ; call ( r0 ) , f , ( r1 ) ; "
      "bfe .s64 d0 , d1 , 70 , 255 ; mad .hi .u16 h0 , h1 , %tid .x , v ; end : st .u8 [ out ] , 0 ;",
      ".global .u64 v [ 2 ] = { 1 , generic ( v ) + 8 } ; .func ( .reg .b32 y ) f ( .param .b32 x ) { ret ; }");
  std::vector<std::string> words(1);
  for (const char c : source) {
    words.back() += c;
    if (c == ' ') words.emplace_back();
  }
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int refused = 0;
  int ran = 0;
  for (int i = 0; i < 3000; ++i) {
    std::vector<std::string> damaged = words;
    damaged[random() % words.size()] = i % 4 == 0 ? "" : words[random() % words.size()];
    std::string joined;
    for (const std::string& word : damaged) joined += word;
    if (!error_of(joined).empty()) {
      ++refused;
      continue;
    }
    TestDevice device(joined);
    const int* out = device.allocate<int>(4);
    if (device.program->kernels().empty()) continue;
    device.program->run({0, {1, 1, 1}, {2, 1, 1}, 0, bytes_of(out), device.variables}, device);
    ++ran;
  }
  EXPECT_GT(refused, 1000);
  EXPECT_GT(ran, 50);
}

TEST(PtxProgram, UnimplementedInstructionsFailOnlyWhenRun) {
  for (const auto& [code, name] : std::initializer_list<std::pair<std::string, std::string>>{
           {"tld4.r.2d.v4.s32.f32 {r0, r1, r2, r3}, [d0, {r4, r5}];", "tld4.r.2d"},
           {"cvt.rn.satfinite.e4m3x2.f32 h0, r0, r1;", "e4m3x2"},
           {"setmaxnreg.inc.sync.aligned.u32 64;", "setmaxnreg"},
           {"mov.u32 r0, %pm0;", "%pm0"},
           {"call missing;", "missing"}}) {
    EXPECT_EQ(outcome_of("@p0 " + code, ".extern .func missing;").ending, Ending::kFinished);
    const Outcome outcome = outcome_of(code, ".extern .func missing;");
    EXPECT_EQ(outcome.ending, Ending::kUnimplemented);
    EXPECT_NE(outcome.detail.find(name), std::string::npos) << outcome.detail;
  }
}

TEST(PtxProgram, BadAccessesEndTheRun) {
  for (const char* body :
       {"ld.u32 r0, [0];", "st.u8 [out+12], 0;", "ld.u8 r0, [out+-1];", "ld.u32 r0, [out]; ld.u64 d0, [out+8];",
        "atom.add.u32 r0, [-4], 1;", ".shared .b32 s; st.shared.u32 [s+4], 0;",
        ".local .b32 l; ld.local.u32 r0, [l+-4];", "ld.param.u32 r0, [address+8];", "st.param.u32 [address], 0;",
        "call out;", "t: .branchtargets a; brx.idx 1, t; a:"}) {
    EXPECT_EQ(outcome_of(body).ending, Ending::kIllegalAddress) << body;
  }
  for (const char* body :
       {"ld.u32 r0, [out+2];", "st.v2.u32 [out+4], {0, 0};", ".shared .b32 s[2]; red.shared.add.u32 [s+1], 1;"}) {
    EXPECT_EQ(outcome_of(body).ending, Ending::kMisalignedAddress) << body;
  }
  EXPECT_EQ(outcome_of("call f;", ".func f { call f; }").ending, Ending::kIllegalAddress);
  EXPECT_EQ(outcome_of("call vprintf, (8, 0);", ".extern .func vprintf(.param .b64 a, .param .b64 b);").ending,
            Ending::kIllegalAddress);
  EXPECT_EQ(outcome_of("trap;").ending, Ending::kTrap);
}

TEST(PtxProgram, ReadingARangeDoesNotMakeItWritable) {
  TestDevice device(kernel_with("ld.u32 r0, [out]; st.u32 [out], 1;"));
  device.read_only = true;
  const Outcome outcome = device.run("k", {}, device.allocate<int>(1));
  EXPECT_TRUE(outcome.detail.starts_with("illegal write of 4 bytes")) << outcome.detail;
}

TEST(PtxProgram, NamedBarriersJoinOnlyTheirWarps) {
  // The first warp waits for the second's arrival. The third waits for the first's store, at no barrier.
  TestDevice device(kernel_with(R"(
      mov.u32 r0, %warpid; setp.eq.u32 p1, r0, 1; setp.eq.u32 p2, r0, 2; @p1 bra produce; @p2 bra watch;
      bar.sync 3, 64; ld.u32 r1, [out]; redux.sync.add.s32 r1, r1, -1; st.volatile.u32 [out+4], r1; exit;
      produce: red.add.u32 [out], 1; bar.arrive 3, 64; exit;
      watch: ld.volatile.u32 r1, [out+4]; setp.eq.u32 p0, r1, 0; @p0 bra watch;)"));
  int* out = device.allocate<int>(2);
  EXPECT_EQ(device.run("k", threads(96), out).ending, Ending::kFinished);
  EXPECT_EQ(out[1], 32 * 32);
}

TEST(PtxProgram, BarriersDoNotWaitForExitedThreads) {
  const Outcome outcome = outcome_of(
      "mov.u32 r0, %tid.x; setp.gt.u32 p0, r0, 40; @p0 exit; bar.sync 0; bar.warp.sync -1;", "", threads(100));
  EXPECT_EQ(outcome.ending, Ending::kFinished) << outcome.detail;
}

TEST(PtxProgram, AWarpThatArrivesAndExitsIsCountedOnce) {
  // The third warp is the slow one.
  TestDevice device(kernel_with(R"(
      mov.u32 r0, %warpid; setp.eq.u32 p0, r0, 0; setp.eq.u32 p1, r0, 1; @p0 bra arrive; @p1 bra wait;
      nanosleep.u32 1000; st.u32 [out], 7;
      arrive: bar.arrive 1, 96; exit;
      wait: bar.sync 1, 96; ld.u32 r1, [out]; st.u32 [out+4], r1;)"));
  int* out = device.allocate<int>(2);
  EXPECT_EQ(device.run("k", threads(96), out).ending, Ending::kFinished);
  EXPECT_EQ(out[1], 7);
}

TEST(PtxProgram, ADeadlockEndsTheRun) {
  EXPECT_EQ(outcome_of("mov.u32 r0, %warpid; bar.sync r0;", "", threads(64)).ending, Ending::kTrap);
}

TEST(PtxProgram, ActiveMaskDoesNotWaitForeverForASpinningLane) {
  TestDevice device(kernel_with(R"(
      mov.u32 r0, %laneid; setp.eq.u32 p0, r0, 1; @p0 bra set;
      spin: ld.volatile.u32 r1, [out]; setp.eq.u32 p0, r1, 0; @p0 bra spin; exit;
      set: activemask.b32 r1; st.volatile.u32 [out], r1;)"));
  int* out = device.allocate<int>(1);
  EXPECT_EQ(device.run("k", threads(2), out).ending, Ending::kFinished);
  EXPECT_EQ(*out, 2);
}

TEST(PtxProgram, CancelEndsAnyEndlessLoop) {
  for (const std::string loop : {"", "bar.sync 0;", "nanosleep.u32 100;", "activemask.b32 r0;",
                                 ".shared .b32 s; ld.volatile.shared.u32 r0, [s];"}) {
    TestDevice device(kernel_with("st.release.sys.u32 [out], 1; again: " + loop + " bra again;"));
    int* started = device.allocate<int>(1);
    std::thread host([&] {
      while (std::atomic_ref(*started).load() == 0) std::this_thread::yield();
      device.cancel = true;
    });
    EXPECT_EQ(device.run("k", threads(32), started).ending, Ending::kCancelled) << loop;
    host.join();
  }
}

}  // namespace
}  // namespace fargpu::emulator::ptx
