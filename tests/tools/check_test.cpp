// `fargpu check`, and the loader's replacements, which it must foresee.
#include <gmock/gmock.h>
#include <unistd.h>

#include "tests/support/files.h"
#include "tests/support/process.h"

namespace fargpu::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using Words = std::vector<std::string>;

class Check : public testing::Test {
 protected:
  static Outcome check(const Words& arguments, const Environment& environment = {}) {
    Words command{built("bin/fargpu"), "check"};
    command.insert(command.end(), arguments.begin(), arguments.end());
    return run(command, environment);
  }

  // A shared library in the folder.
  std::string compile(const std::string& name, const std::string& source, const Words& flags = {}) const {
    Words command{"cc", "-shared", "-fPIC", "-o", folder_ / name, "-xc", "-", "-xnone"};
    command.insert(command.end(), flags.begin(), flags.end());
    const Outcome outcome = run(command, {}, source);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return folder_ / name;
  }

  // A library whose run_workload() returns what `function` of a bundled `soname` does. The bundled one returns 99.
  std::string importer(const std::string& name, const std::string& soname, const std::string& function) const {
    const std::string bundled = compile(soname, "int " + function + "() { return 99; }", {"-Wl,-soname," + soname});
    return compile(name, "int " + function + "(); int run_workload() { return " + function + "(); }",
                   {bundled, "-Wl,--disable-new-dtags,-rpath,$ORIGIN"});
  }

  const TempFolder folder_;
};

TEST_F(Check, ListsWhatAStaticRuntimeIsAskedFor) {
  const Outcome outcome = check({built("tests/loader/static")});
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  // Of the several hundred that are linked in.
  EXPECT_THAT(outcome.out, ContainsRegex("libcudart.so.13: 1?[0-9] functions"));
  EXPECT_THAT(outcome.out, HasSubstr("Nothing stops"));
}

TEST_F(Check, FindsAStrippedRuntimeInALibraryThatTheProgramLoads) {
  ASSERT_EQ(run({"strip", built("tests/loader/libstatic.so"), "-o", folder_ / "libkernels.so"}).status, 0);
  const std::string outer =
      compile("outer.so", "", {"-Wl,--no-as-needed,-rpath,$ORIGIN", "-L", folder_.path(), "-lkernels"});
  const Outcome outcome = check({outer});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("problem: libkernels.so holds a stripped static CUDA runtime"));

  ::unlink((folder_ / "libkernels.so").c_str());
  EXPECT_THAT(check({outer}).out, HasSubstr("problem: outer.so needs libkernels.so, which is not found"));
}

TEST_F(Check, RefusesABuildForCuda11) {
  const Outcome outcome = check({importer("old.so", "libcudart.so.11", "cudaFree")});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("problem: old.so needs libcudart.so.11, and fargpu has libcudart.so.13"));
}

TEST_F(Check, NamesAnImportThatItsLibraryForCuda12Lacks) {
  const Outcome outcome = check({importer("old.so", "libcudart.so.12", "cudaBindTexture")});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("imports cudaBindTexture, which fargpu's libcudart.so.12 does not have"));
}

TEST_F(Check, ForeseesWhatTheLoaderDoesWithARenamedLibrary) {
  const auto launch = [](const std::string& library) {
    return run({built("bin/fargpu"), "run", "--emulate", "--", built("tests/loader/opener"), library, "run_workload"});
  };
  const std::string refused = importer("refused.so", "libcufile-0a1b2c3d.so.0.1", "cuFileUseCount");
  const Outcome listed = check({refused});
  EXPECT_EQ(listed.status, 0);
  EXPECT_THAT(listed.out, HasSubstr("libcufile.so.0: 1 function, 1 unsupported:\n    cuFileUseCount\n"));
  const Outcome ran = launch(refused);
  EXPECT_EQ(ran.status, 0);
  EXPECT_THAT(ran.err, testing::StartsWith("fargpu: cuFileUseCount is not supported: cuFile cannot"));

  const std::string unknown = importer("unknown.so", "libnvjpeg.0a1b2c3d.so.13", "nvjpegOfTheFuture");
  EXPECT_THAT(check({unknown}).out, HasSubstr("problem: unknown.so imports nvjpegOfTheFuture"));
  EXPECT_THAT(launch(unknown).err, HasSubstr("undefined symbol: nvjpegOfTheFuture"));
}

TEST_F(Check, AStandInAnswersItsVersionAndComplainsOnce) {
  const std::string user = compile("user.so", R"(
    int cuptiGetVersion(unsigned*), cuptiFinalize(), cuptiUnsubscribe();
    int run_workload() {
      unsigned version = 0;
      return cuptiGetVersion(&version) || version / 10000 != 13 || cuptiFinalize() != 27 || cuptiUnsubscribe() != 27;
    })",
                                   {built("lib/libcupti.so.13")});
  EXPECT_THAT(run({"nm", "-D", user}).out, HasSubstr("cuptiFinalize@libcupti.so.13"));
  const Outcome outcome =
      run({built("tests/loader/opener"), user, "run_workload"}, {{"LD_LIBRARY_PATH", built("lib")}});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, testing::MatchesRegex("fargpu: cuptiFinalize is not supported: [^\n]*\n"));
}

TEST_F(Check, ReadsAWholeDistributionAndRunsNoneOfIt) {
  const Environment user{{"PYTHONUSERBASE", folder_.path()}, {"PYTHONNOUSERSITE", std::nullopt}};
  const std::string python = "/usr/bin/python3";
  std::string site = run({python, "-m", "site", "--user-site"}, user).out;
  site = site.substr(folder_.path().size() + 1, site.find('\n') - folder_.path().size() - 1);
  ASSERT_EQ(run({"mkdir", "-p", folder_ / site + "/kit", folder_ / site + "/Tool_Kit-1.0.dist-info"}).status, 0);
  const std::string trap = "import os; os.mkdir('" + folder_ / "ran" + "')\n";
  for (const char* name : {"/kit/__init__.py", "/kit.pth", "/usercustomize.py"}) folder_.write(site + name, trap);
  compile(site + "/a,b.so", "int cudaGLSetGLDevice(); int f() { return cudaGLSetGLDevice(); }");
  folder_.write(site + "/Tool_Kit-1.0.dist-info/RECORD", "kit/__init__.py,,\n\"a,b.so\",,\n");

  for (const char* name : {"kit", "tool-kit"}) {
    const Outcome outcome = check({"--python", python, name}, user);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.out, HasSubstr("1 unsupported:\n    cudaGLSetGLDevice\n      (a graphics API's objects are"));
  }
  EXPECT_NE(::access((folder_ / "ran").c_str(), F_OK), 0);
}

TEST_F(Check, BadSubjectsAreNamedInOneLine) {
  const std::string library = read_file(built("tests/loader/libstatic.so"));
  const std::pair<Words, std::string> cases[] = {
      {{}, "name one program or package"},
      {{"no_such_thing"}, "neither a program nor a package"},
      {{"--python", folder_ / "none", "kit"}, folder_ / "none"},
      {{folder_ / "none"}, "No such file"},
      {{folder_.write("train.py", "import torch\n")}, "name the packages that it uses"},
      {{folder_.write("cut", library.substr(0, 100))}, "not an x86-64 program"},
  };
  for (const auto& [arguments, words] : cases) {
    const Outcome outcome = check(arguments);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(words));
    EXPECT_EQ(outcome.err.find('\n'), outcome.err.size() - 1) << outcome.err;
  }
}

TEST(FunctionPage, GivesEachKindOfFunctionItsClass) {
  const std::string page = read_file(built("docs/functions.md"));
  for (const char* row :
       {"`cuLaunchKernel_ptsz` | queued", "`cuMemAlloc_v2` | waits", "`cuMemAlloc` | unsupported",
        "`cuTensorMapEncodeTiled` | remembered", "`cudaStreamIsCapturing` | local", "`cudaMemsetAsync` | queued",
        "`cudaEventCreate` | creates", "`cudaGLSetGLDevice` | unsupported", "`nvmlDeviceGetCount_v2` | local",
        "`nvmlDeviceGetName` | waits", "`nvmlUnitGetCount` | unsupported", "`cuptiGetVersion` | local"}) {
    EXPECT_NE(page.find(row), std::string::npos) << row;
  }
}

}  // namespace
}  // namespace fargpu::test
