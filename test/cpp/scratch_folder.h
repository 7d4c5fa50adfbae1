// A temporary folder of files that a test describes.
#ifndef WOQ_TEST_SCRATCH_FOLDER_H_
#define WOQ_TEST_SCRATCH_FOLDER_H_

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

namespace woq::test {

class ScratchFolder {
 public:
  ScratchFolder() {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

  // Returns the file's path.
  std::string write(const std::string& name, const std::string& line) const {
    const std::filesystem::path file = path_ + '/' + name;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << line << '\n';
    return file;
  }

 private:
  std::string path_ = testing::TempDir() + "woqgemm-XXXXXX";
};

}  // namespace woq::test

#endif  // WOQ_TEST_SCRATCH_FOLDER_H_
