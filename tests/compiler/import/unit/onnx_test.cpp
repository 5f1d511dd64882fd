#include <doctest/doctest.h>

#include "compiler/ir/operator.h"
#include "tests/compiler/import/unit/model_files.h"
#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

using doctest::Contains;

constexpr std::string_view kPyTorch = R"(producer_name: "pytorch")";

TEST_CASE("use tells parameters from constants and state") {
  const std::string model = onnx_bytes(R"(
    g (float[batch, 2, 3] x) => (float[] y)
    <float[2] w = {1, 1}, float[2] b = {0, 0}, float[2] mean = {0, 0}, float[2] var = {1, 1},
     float[3] scales = {1, 1, 2}, float half = {0.5}> {
      n, next_mean, next_var = BatchNormalization<training_mode = 1>(x, w, b, mean, var)
      r = Resize(n, , scales)
      y = Mul(r, half)
    })");
  const Graph graph = load_bytes(model);
  CHECK(weights_of(graph) == "parameter w, parameter b, state mean, state var");
  CHECK(output_of(graph) == "f32[batch, 2, 6]");
  CHECK(graph.updates.size() == 2);
  CHECK(load_bytes(model, {.inference = true}).updates.empty());
  CHECK(load_bytes(model, {.batchnorm = Statistics::frozen}).updates.empty());
}

TEST_CASE("a converter's BatchNorm trains only once the user has said how") {
  const std::string model = onnx_bytes(R"(
    g (float[batch, 2] x) => (float[] y)
    <float[2] w = {1, 1}, float[2] b = {0, 0}, float[2] mean = {1, 2}, float[2] var = {3, 4}> {
      y = BatchNormalization(x, w, b, mean, var)
    })");
  CHECK(refusal_of(model).c_str() == Contains("--batchnorm batch or --batchnorm frozen"));
  CHECK(load_bytes(model, {.batchnorm = Statistics::batch}).updates.size() == 2);
  CHECK(load_bytes(model, {.batchnorm = Statistics::frozen}).updates.empty());
}

TEST_CASE("a Constant beside initializers trains if a layer reads it, or the user names it") {
  const std::string model = onnx_bytes(R"(
    g (float[batch, 2] x) => (float[] y) <float[2] b = {1, 2}> {
      w = Constant<value = float[2, 2] {1, 2, 3, 4}>()
      shift = Constant<value = float[2] {5, 6}>()
      h = Gemm(x, w, b)
      y = Add(h, shift)
    })");
  CHECK(weights_of(load_bytes(model)) == "parameter b, parameter w, constant shift");
  CHECK(weights_of(load_bytes(model, {.train = {"sh*"}})) ==
        "parameter b, parameter w, parameter shift");
}

TEST_CASE("weights that PyTorch merged are separated") {
  constexpr std::string_view kText = R"(
    g (float[batch, 2] x) => (float[] y) <float[2] first = {1, 1}> {
      second = Identity(first)
      h = Mul(x, first)
      y = Mul(h, second)
    })";
  CHECK(weights_of(load_bytes(onnx_bytes(kText, kPyTorch))) == "parameter first, parameter second");
  CHECK(weights_of(load_bytes(onnx_bytes(kText))) == "parameter first");
}

TEST_CASE("a transposed copy of a weight is tied to it") {
  const auto model = [](const std::string& elements) {
    return onnx_bytes(R"(g (int64[batch] x) => (float[] y)
      <float[3, 2] table = {1, 2, 3, 4, 5, 6}, float[2, 3] "onnx::MatMul_7" = {)" +
                          elements + R"(}> {
        h = Gather(table, x)
        y = MatMul(h, "onnx::MatMul_7")
      })",
                      kPyTorch);
  };
  const Graph graph = load_bytes(model("1, 3, 5, 2, 4, 6"));
  CHECK(weights_of(graph) == "parameter table");
  CHECK(graph.leaves.back().aliases == std::vector<std::string>{"onnx::MatMul_7"});
  CHECK(weights_of(load_bytes(model("1, 3, 5, 2, 4, 7"))) ==
        "parameter table, parameter onnx::MatMul_7");
}

TEST_CASE("a cast to COMPLEX128 is one to bfloat16 only in PyTorch's files") {
  constexpr std::string_view kText = "g (float[n] x) => (bfloat16[n] y) { y = Cast<to = 15>(x) }";
  CHECK(output_of(load_bytes(onnx_bytes(kText, kPyTorch))) == "bf16[n]");
  CHECK(refusal_of(onnx_bytes(kText)).c_str() == Contains("COMPLEX128 is not supported"));
}

TEST_CASE("a model's own function takes its caller's attributes, and cannot recurse for ever") {
  const auto model = [](const std::string& body) {
    return onnx_bytes(R"(g (float[batch, 2, 3] x) => (float[] y) { y = own.Flat<at = 2>(x) }
      <domain: "own", opset_import: ["" : 18, "own" : 1]>
      Flat <at> (a) => (b) { b = )" +
                      body + " }");
  };
  CHECK(output_of(load_bytes(model("Flatten<axis: int = @at>(a)"))) == "f32[2*batch, 3]");
  CHECK(refusal_of(model("own.Flat(a)")).c_str() == Contains("nest more than 64 deep"));
}

TEST_CASE("unsupported operators are refused together, unless only a spare output needs them") {
  const std::string body = "{ h = own.First(x) \n y = own.Second(h) \n z = Neg(x) }";
  CHECK(refusal_of(onnx_bytes("g (float[n] x) => (float[n] y) " + body)).c_str() ==
        Contains("own::First, own::Second"));
  CHECK(refusal_of(onnx_bytes("g (float[n] x) => (float y, float[n] z) " + body)) != "");
  const std::string spare = onnx_bytes("g (float[n] x) => (float[n] y, float[n] z) " + body);
  CHECK(refusal_of(spare).c_str() == Contains("Name the ones that you need with --output"));
  CHECK(refusal_of(spare, {.scored = true}).c_str() == Contains("the outputs y cannot be made"));
  const Graph graph = load_bytes(spare, {.names_outputs = true});
  CHECK(graph.outputs.size() == 1);
  CHECK(graph.notes.at(0).c_str() == Contains("left out the outputs y"));
}

TEST_CASE("an attribute that is not understood is refused, at its node") {
  CHECK(
      refusal_of(onnx_bytes("g (float[n] x) => (float[n] y) { y = Relu<slope = 2>(x) }")).c_str() ==
      Contains("model: the node y (Relu): the attribute 'slope' is not supported"));
}

TEST_CASE("external data must be whole, and inside the model's folder") {
  ScratchFolder folder;
  folder.write("inner/weights", std::string(12, '\1'));
  std::filesystem::create_symlink(folder.write("secret", std::string(12, '\1')),
                                  folder / "inner/link");
  const auto load = [&](const std::map<std::string, std::string>& place) {
    return load_model(folder.write(
        "inner/model",
        onnx_bytes_with_external(
            "g (float[n, 2] x) => (float[] y) <float[2] w = {0, 0}> { y = Mul(x, w) }", place)));
  };
  CHECK(load({{"location", "weights"}, {"offset", "4"}}).leaves.back().data.bytes[7] ==
        std::byte{1});
  CHECK_THROWS_WITH(load({{"location", "weights"}, {"offset", "5"}}), Contains("cut short"));
  CHECK_THROWS_WITH(load({{"location", "weights"}, {"offset", "-4"}}), Contains("'-4'"));
  CHECK_THROWS_WITH(load({{"location", "absent"}}), Contains("'absent', which is missing"));
  for (const std::string& outside :
       {std::string("../secret"), std::string("link"), (folder / "secret").string()}) {
    CHECK_THROWS_WITH(load({{"location", outside}}), Contains("outside the model's folder"));
  }
}

TEST_CASE("external data may be over 4 GiB, and linked into a cache beside its model") {
  constexpr std::int64_t kBytes = std::int64_t{5} << 30;
  ScratchFolder folder;
  const auto weights = folder.write("blobs/1", "");
  std::filesystem::resize_file(weights, 2 * kBytes - 1);  // a hole, which takes no room
  std::ofstream(weights, std::ios::app) << '\7';
  const auto model = folder.write(
      "blobs/2",
      onnx_bytes_with_external(
          "g (int64[n] x) => (float[] y) <float[1310720, 1024] w = {0}> { y = Gather(w, x) }",
          {{"location", "weights"}, {"offset", std::to_string(kBytes)}}));
  std::filesystem::create_directory(folder / "snapshot");
  std::filesystem::create_symlink(weights, folder / "snapshot/weights");
  std::filesystem::create_symlink(model, folder / "snapshot/model");
  const Graph graph = load_model(folder / "snapshot/model");
  REQUIRE(std::ssize(graph.leaves.back().data.bytes) == kBytes);
  CHECK(graph.leaves.back().data.bytes.back() == std::byte{7});
}

TEST_CASE("a tensor whose shape lies is refused") {
  const auto model = [](const std::string& shape) {
    return onnx_bytes("g (float[n] x) => (float[] y) <float[" + shape +
                      "] w = {1}> { y = Mul(x, w) }");
  };
  CHECK(refusal_of(model("1000000000")).c_str() == Contains("the file holds 4"));
  CHECK(refusal_of(model("4000000000, 4000000000")).c_str() == Contains("no tensor can be"));
}

}  // namespace
}  // namespace koila
