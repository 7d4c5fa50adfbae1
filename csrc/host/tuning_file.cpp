#include "host/tuning_file.h"

#include <sys/stat.h>

#include <cerrno>
#include <fstream>
#include <iterator>
#include <system_error>

#include "base/environment.h"
#include "base/refuse.h"

namespace woq {
namespace {

constexpr int64_t kLargestFile = int64_t{8} << 20;  // some 20,000 entries

}  // namespace

std::string tuning_path() {
  // With the version in the name, releases that share a folder leave each other's tables alone.
  const std::string name = "/tuning-v" + std::to_string(kTuningVersion) + ".json";
  if (const std::string folder = environment_variable("WOQGEMM_CACHE_DIR"); !folder.empty()) {
    return folder + name;
  }
  if (const std::string cache = environment_variable("XDG_CACHE_HOME"); !cache.empty()) {
    return cache + "/woqgemm" + name;
  }
  const std::string home = environment_variable("HOME");
  return home.empty() ? "" : home + "/.cache/woqgemm" + name;
}

TuningFile read_tuning_file(const std::string& path, const std::string& cpu) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  try {
    // Opening a pipe would wait for ever.
    if (!S_ISREG(status.st_mode)) refuse("it is not a file");
    if (status.st_size > kLargestFile) refuse("it has over ", kLargestFile >> 20, " MiB");
    std::ifstream file(path, std::ios::binary);
    if (!file) refuse(std::generic_category().message(errno));
    const std::string text(std::istreambuf_iterator<char>(file), {});
    auto table = std::make_shared<const TuningTable>(parse_tuning_table(text, cpu));
    if (table->complaint.empty()) return {table, ""};
    return {table, "ignoring a part of the tuning table " + path + ": " + table->complaint};
  } catch (const std::exception& error) {
    return {nullptr, "ignoring the tuning table " + path + ": " + error.what()};
  }
}

}  // namespace woq
