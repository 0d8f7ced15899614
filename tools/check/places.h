// Where programs, packages and libraries are. Nothing here runs any of their code. All throw Error.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace fargpu::tools {

// The program that a shell would start. Empty if there is none.
std::string find_program(const std::string& name);

// The files of the installed distribution that has this name or provides this package, or else of the package's
// folder, for the interpreter `python`. Empty if there is none.
std::vector<std::string> find_package(const std::string& name, const std::string& python);

// All files below a folder.
std::vector<std::string> files_in(const std::string& folder);

// The dynamic linker's cache: paths by soname.
std::map<std::string, std::string> system_libraries();

}  // namespace fargpu::tools
