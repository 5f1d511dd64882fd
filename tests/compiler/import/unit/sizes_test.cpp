#include <doctest/doctest.h>

#include "compiler/ir/operator.h"
#include "tests/compiler/import/unit/model_files.h"

namespace koila {
namespace {

using doctest::Contains;

TEST_CASE("a chain of operators on shapes leaves one reshape") {
  const Graph graph = load_bytes(onnx_bytes(R"(
    g (float[batch, T, 6] x) => (float[] y) {
      shape = Shape(x)
      zero = Constant<value_ints = [0]>()
      three = Constant<value_ints = [3]>()
      rest = Constant<value_ints = [-1]>()
      n = Gather(shape, zero)
      heads = Mul(n, three)
      target = Concat<axis = 0>(heads, rest)
      y = Reshape(x, target)
    })"));
  CHECK(graph.nodes.size() == 1);
  CHECK(output_of(graph) == "f32[3*batch, 2*T]");
  CHECK(graph.guards.empty());
  CHECK(graph.hints.at("batch") == 32);
}

TEST_CASE("arithmetic on scalars becomes one literal, and a size stays symbolic in it") {
  const Graph graph = load_bytes(onnx_bytes(R"(
    g (float[batch, 4] x) => (float[] y) {
      nine = Constant<value_float = 9.0>()
      three = Sqrt(nine)
      count = Size(x)
      real = Cast<to = 1>(count)
      scale = Mul(real, three)
      y = Div(x, scale)
    })"));
  REQUIRE(graph.nodes.size() == 2);
  CHECK(std::get<Size>(literal_of(graph.nodes[0])).text() == "12*batch");
}

TEST_CASE("two names for one size become the first") {
  const std::string model =
      onnx_bytes("g (float[a, 4] x, float[b, c] z) => (float[] y) { y = Add(x, z) }");
  const Graph graph = load_bytes(model, {.dims = {{"b", 7}}});
  CHECK(graph.hints == std::map<std::string, std::int64_t>{{"a", 7}});
  CHECK(output_of(graph) == "f32[a, 4]");
  CHECK(refusal_of(model, {.dims = {{"a", 3}, {"b", 7}}}).c_str() == Contains("b is given as 7"));
  CHECK(refusal_of(model, {.dims = {{"d", 3}}}).c_str() == Contains("its free sizes are: a, b, c"));
}

TEST_CASE("inputs that meet only after flattening share their sizes") {
  const Graph graph = load_bytes(onnx_bytes(R"(
    g (float[s0, s1] x, float[s2, s3] z) => (float[] y) {
      p = Flatten<axis = 0>(x)
      q = Flatten<axis = 0>(z)
      y = Add(p, q)
    })"));
  CHECK(graph.hints.size() == 2);
  CHECK(graph.guards.empty());
}

TEST_CASE("an example must suit the input") {
  const std::string model = onnx_bytes("g (float[batch, 4] x) => (float[] y) { y = Neg(x) }");
  CHECK(load_bytes(model, {.example = {{"x", f32({9, 4})}}}).hints.at("batch") == 9);
  CHECK(refusal_of(model, {.example = {{"x", f32({9, 5})}}}).c_str() == Contains("f32[9, 5]"));
  CHECK(refusal_of(model, {.example = {{"x", f32({9})}}}).c_str() == Contains("f32[9]"));
}

TEST_CASE("a branch on a size is taken under a guard, and one on data cannot train") {
  const auto branch = [](const std::string& value) {
    return onnx_bytes("g (int64[batch] x) => (int64[] y) { " + value + R"(
      ten = Constant<value_int = 10>()
      few = Less(n, ten)
      y = If(few) <then_branch = a () => (int64[] p) { p = Neg(x) },
                   else_branch = b () => (int64[] q) { q = Abs(x) }>
    })");
  };
  const Graph graph = load_bytes(branch("n = Size(x)"));
  CHECK(graph.nodes.back().op->name == "aten::abs");
  REQUIRE(graph.guards.size() == 1);
  CHECK((graph.guards[0].right - graph.guards[0].left).text() == "batch - 10");
  CHECK(refusal_of(branch("n = ReduceMax(x)")).c_str() == Contains("only with --inference"));
  CHECK(load_bytes(branch("n = ReduceMax(x)"), {.inference = true}).control != nullptr);
}

TEST_CASE("a fixed batch is freed only if samples do not mix") {
  const auto model = [](const std::string& batch, const std::string& axis) {
    return onnx_bytes("g (float[" + batch + R"(, 6] x) => (float[] y) {
      target = Constant<value_ints = [)" +
                      batch + R"(, 2, 3]>()
      r = Reshape(x, target)
      y = Softmax<axis = )" +
                      axis + ">(r) }");
  };
  for (const std::string batch : {"1", "4"}) {
    CHECK(output_of(load_bytes(model(batch, "2"))) == "f32[batch, 2, 3]");
    CHECK(output_of(load_bytes(model(batch, "0"))) == "f32[" + batch + ", 2, 3]");
    CHECK(refusal_of(model(batch, "0"), {.example = {{"x", f32({9, 6})}}}).c_str() ==
          Contains("the node y works across the batch"));
  }
}

TEST_CASE("a batch of one is not freed where samples would share a mean or a random draw") {
  const auto output = [](const std::string& body) {
    return output_of(load_bytes(onnx_bytes("g (float[1, 6] x) => (float[] y) {" + body + "}")));
  };
  CHECK(output("m = ReduceMean(x) \n n = Neg(m) \n y = Add(x, n)") == "f32[1, 6]");
  CHECK(output("m = ReduceMean(x) \n y = Neg(m)") == "f32[1, 1]");
  CHECK(output("r = RandomNormal<shape = [1, 6]>() \n y = Add(x, r)") == "f32[1, 6]");
  CHECK(output("r = RandomNormalLike(x) \n y = Add(x, r)") == "f32[batch, 6]");
}

TEST_CASE("a tensor that only repeats along a fixed batch is freed with it") {
  const auto model = [](const std::string& token) {
    return onnx_bytes("g (float[2, 5] x) => (float[] y) <" + token + R"(, int64[2] size = {2, 1}> {
      tokens = Expand(token, size)
      y = Concat<axis = 1>(tokens, x)
    })");
  };
  CHECK(output_of(load_bytes(model("float[1, 1] token = {3}"))) == "f32[batch, 6]");
  CHECK(output_of(load_bytes(model("float[2, 1] token = {3, 4}"))) == "f32[2, 6]");
}

TEST_CASE("a bare squeeze holds a batch of one to its size") {
  const std::string model = onnx_bytes("g (float[1, 6] x) => (float[] y) { y = Squeeze(x) }");
  CHECK(output_of(load_bytes(model)) == "f32[6]");
}

TEST_CASE("an output whose size depends on the data comes with its size, unless a loss reads it") {
  const std::string body = "{ y = NonZero(x) \n z = Neg(x) }";
  const std::string both = onnx_bytes("g (float[n] x) => (int64[] y, float[] z) " + body);
  const Graph graph = load_bytes(both);
  CHECK(output_of(graph) == "i64[1, n]");
  CHECK(graph.outputs.back().name == "y$size1");
  CHECK(graph.hints.size() == 1);
  CHECK(load_bytes(both, {.scored = true}).outputs.size() == 1);
  CHECK(output_of(load_bytes(onnx_bytes("g (float[n] x) => (int64[] y) " + body),
                             {.scored = true})) == "i64[1, $data1]");
}

}  // namespace
}  // namespace koila
