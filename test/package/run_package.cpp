// Runs an AOTInductor package with LibTorch alone. Usage: run_package PACKAGE OUT ID...
// It writes the bytes of the model's result for those token ids to OUT, and prints its memory map.
#include <ATen/ops/from_blob.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdint>
#include <exception>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 4) return 2;
  std::vector<int64_t> ids;
  for (int i = 3; i < argc; ++i) ids.push_back(std::stoll(argv[i]));
  const at::Tensor input = at::from_blob(ids.data(), {argc - 3}, at::TensorOptions(at::kLong));

  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  const at::Tensor result = model.run({input}).at(0).contiguous();

  std::ofstream out(argv[2], std::ios::binary);
  out.write(static_cast<const char*>(result.const_data_ptr()),
            static_cast<std::streamsize>(result.nbytes()));
  std::cout << std::ifstream("/proc/self/maps").rdbuf();
  return out ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
