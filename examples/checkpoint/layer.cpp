// Multiplies by one layer of a folder that `woqgemm quantize` wrote or exported. It reads rows of x
// from standard input, and prints rows of y:
//   layer FOLDER model.layers.0.mlp.up_proj < x.txt
#include <woq/linear.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using nlohmann::json;
using woq::DType;

struct Tensor {
  DType dtype = DType::kUInt8;
  int64_t rows = 1;  // a vector is one row
  int64_t cols = 1;
  std::vector<uint8_t> bytes;

  woq::ConstMatrix view() const { return {bytes.data(), dtype, rows, cols}; }
};

using Tensors = std::map<std::string, Tensor>;

void require(bool holds, const std::string& problem) {
  if (!holds) throw std::runtime_error(problem);
}

std::vector<uint8_t> read(const std::filesystem::path& path, uint64_t begin, uint64_t end) {
  require(begin <= end && end <= file_size(path), path.string() + " is cut short or damaged");
  std::vector<uint8_t> bytes(end - begin);
  std::ifstream file(path, std::ios::binary);
  file.seekg(begin).read(reinterpret_cast<char*>(bytes.data()), bytes.size());
  require(file.good(), "cannot read " + path.string());
  return bytes;
}

Tensor read_tensor(const std::filesystem::path& path, uint64_t start, const json& entry) {
  const std::map<std::string, std::pair<DType, uint64_t>> types = {
      {"F32", {DType::kFloat32, 4}}, {"BF16", {DType::kBFloat16, 2}}, {"F16", {DType::kFloat16, 2}},
      {"U8", {DType::kUInt8, 1}},    {"I32", {DType::kInt32, 4}},     {"I64", {DType::kInt64, 8}}};
  const auto [dtype, size] = types.at(entry.at("dtype"));
  const std::vector<int64_t> shape = entry.at("shape");
  const std::pair<uint64_t, uint64_t> range = entry.at("data_offsets");
  Tensor tensor{dtype, shape.size() == 2 ? shape[0] : 1, shape.empty() ? 1 : shape.back(),
                read(path, start + range.first, start + range.second)};
  const int64_t count = tensor.bytes.size() / size;
  require(tensor.rows > 0 && count % tensor.rows == 0 && count / tensor.rows == tensor.cols,
          "a tensor's shape and size differ in " + path.string());
  return tensor;
}

// A safetensors file is the size of a JSON header, the header, and the data that it points into.
Tensors read_layer(const std::filesystem::path& folder, const std::string& layer) {
  Tensors tensors;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (file.path().extension() != ".safetensors") continue;
    uint64_t size = 0;
    const std::vector<uint8_t> size_bytes = read(file, 0, 8);
    for (int i = 7; i >= 0; --i) size = size << 8 | size_bytes[i];
    const json header = json::parse(read(file, 8, 8 + size));
    for (const auto& [name, entry] : header.items()) {
      if (name.rfind(layer + ".", 0) != 0) continue;
      tensors[name.substr(layer.size() + 1)] = read_tensor(file, 8 + size, entry);
    }
  }
  return tensors;
}

// compressed-tensors packs unsigned zero points down the rows, into int32 words.
std::vector<int32_t> unpack_zeros(const Tensor& words, int64_t n, int bits) {
  const int per_word = 32 / bits;
  std::vector<int32_t> zeros;
  for (int64_t row = 0; row < n; ++row) {
    for (int64_t group = 0; group < words.cols; ++group) {
      const int64_t bit = (row / per_word * words.cols + group) * 32 + row % per_word * bits;
      const int value = words.bytes.at(bit / 8) >> bit % 8 & ((1 << bits) - 1);
      zeros.push_back(bits == 8 ? value - 128 : value);
    }
  }
  return zeros;
}

woq::PackedWeight pack_compressed(Tensors& tensors, const json& scheme) {
  const int bits = scheme.at("num_bits");
  Tensor& codes = tensors.at("weight_packed");
  const int64_t n = codes.rows;
  const int64_t row_bytes = codes.bytes.size() / n;
  woq::QuantizedWeight weight;
  weight.scales = tensors.at("weight_scale").view();
  if (scheme.at("type") == "float") {
    weight.format = woq::Format::kMxfp4;
    weight.codes = codes.view();
    return woq::pack(weight);
  }
  // Words of nibbles are our layout already. Bytes are unsigned, and ours are signed.
  if (bits == 8) {
    for (uint8_t& code : codes.bytes) code ^= 0x80;
  }
  const Tensor& shape = tensors.at("weight_shape");
  require(shape.dtype == DType::kInt64 && shape.cols == 2, "weight_shape is not two int64");
  const int64_t k = reinterpret_cast<const int64_t*>(shape.bytes.data())[1];
  require(k > 0 && k <= row_bytes * 8 / bits, "weight_shape does not fit weight_packed");
  weight.format = bits == 8 ? woq::Format::kInt8 : woq::Format::kInt4;
  const DType code_type = bits == 8 ? DType::kInt8 : DType::kUInt8;
  weight.codes = {codes.bytes.data(), code_type, n, (k * bits + 7) / 8, row_bytes, 1};
  weight.in_features = k;
  if (!scheme.at("group_size").is_null()) weight.group_size = scheme.at("group_size");
  std::vector<int32_t> zeros;
  if (const auto words = tensors.find("weight_zero_point"); words != tensors.end()) {
    zeros = unpack_zeros(words->second, n, bits);
    weight.zeros = {zeros.data(), DType::kInt32, n, words->second.cols};
  }
  return woq::pack(weight);
}

void multiply(const std::filesystem::path& folder, const std::string& layer) {
  const auto path = folder / "config.json";
  const json config = json::parse(read(path, 0, file_size(path))).at("quantization_config");
  Tensors tensors = read_layer(folder, layer);
  // woqgemm's own checkpoints hold a weight's packed bytes, which need only be viewed.
  const bool is_packed = config.at("quant_method") == "woqgemm";
  require(!is_packed || config.at("version") == 1, "the checkpoint's version is not 1");
  const auto found = tensors.find(is_packed ? "weight" : "weight_packed");
  require(found != tensors.end() && (!is_packed || found->second.dtype == DType::kUInt8),
          folder.string() + " has no quantized layer " + layer);
  const woq::PackedWeight weight =
      is_packed ? woq::PackedWeight::view(found->second.bytes.data(), found->second.bytes.size())
                : pack_compressed(tensors, config.at("config_groups").at("group_0").at("weights"));
  const int64_t n = weight.describe().codes.rows;
  const int64_t k = weight.describe().in_features;

  const std::vector<float> x(std::istream_iterator<float>(std::cin), {});
  require(std::cin.eof() && x.size() % k == 0,
          "x must be rows of " + std::to_string(k) + " numbers");
  const int64_t m = x.size() / k;
  std::vector<float> y(m * n);
  woq::Options options;
  if (tensors.count("bias") != 0) options.bias = tensors.at("bias").view();
  woq::woq_linear({x.data(), DType::kFloat32, m, k}, weight, {y.data(), DType::kFloat32, m, n},
                  options);
  std::cout.precision(9);
  for (int64_t i = 0; i < m * n; ++i) std::cout << y[i] << ((i + 1) % n == 0 ? '\n' : ' ');
}

}  // namespace

int main(int argc, char** argv) try {
  require(argc == 3, "usage: layer FOLDER LAYER < x.txt");
  multiply(argv[1], argv[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
