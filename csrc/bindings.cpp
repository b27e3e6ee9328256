// The Python module outrider._core. Every size is checked here or in the callee before any memory is touched.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "ops/ops.h"
#include "pack.h"
#include "placement.h"
#include "require.h"
#include "sampler.h"
#include "system.h"

namespace nb = nanobind;
using namespace outrider;

namespace {

template <class T, int kDims>
using Array = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;
using Tokens = std::vector<int32_t>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class T>
std::span<T> span_of(const Array<T, 1>& array) {
  return {array.data(), array.size()};
}

// A layout with its data, which it keeps alive.
struct BoundMatrix : Matrix {
  BoundMatrix(const Matrix& layout, const Array<const uint8_t, 1>& packed, int hadamard, Tokens columns)
      : Matrix(layout), owner(packed), order(std::move(columns)) {
    require(packed.size() == bytes, "the buffer does not fit the layout");
    require(hadamard == 0 || (hadamard > 0 && std::has_single_bit(unsigned(hadamard)) && cols % hadamard == 0),
            "a Hadamard transform's size must be a power of two that divides the inputs");
    require(hadamard == 0 || format != Format::kBlocks, "block types have no Hadamard transform");
    require(order.empty() ? input.cols == cols : order.size() == size_t(input.cols), "an order must list every input");
    const int least = format == Format::kBlocks ? -1 : 0;
    for (int32_t col : order) require(col >= least && col < cols, "an order lists an input that does not exist");
    data = packed.data();
    input.hadamard = hadamard;
    input.order = order.empty() ? nullptr : order.data();
  }
  BoundMatrix(const BoundMatrix&) = delete;

  Array<const uint8_t, 1> owner;
  Tokens order;
};

template <class T>
int rows_of(const Array<T, 2>& array, long long cols) {
  require(array.shape(0) <= kMaxSize && static_cast<long long>(array.shape(1)) == cols, "an array has the wrong shape");
  return static_cast<int>(array.shape(0));
}

nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> placed(const Runtime& runtime, const std::vector<Matrix>& layouts,
                                                    const Array<const uint8_t, 1>& data) {
  size_t bytes = 0;
  for (const Matrix& layout : layouts) bytes += layout.bytes;
  require(bytes > 0 && data.size() == bytes, "the buffer does not fit the layouts");
  // A huge page would hold several nodes' parts of a matrix.
  auto* pages = new Pages(bytes, runtime.pool.nodes().size() == 1);
  const nb::capsule owner(pages, [](void* own) noexcept { delete static_cast<Pages*>(own); });
  {
    const nb::gil_scoped_release unlocked;
    place(runtime.pool, layouts, data.data(), pages->data());
  }
  return {pages->data(), {bytes}, owner};
}

template <class Byte, class Body>
void for_chunks(Runtime& runtime, std::span<Byte> data, const Body& body) {
  constexpr size_t kChunk = 1 << 20;
  const std::lock_guard lock(runtime.use);
  const Confinement confined(runtime.pool.nodes()[0].processors);
  runtime.pool.run(static_cast<int>((data.size() + kChunk - 1) / kChunk), [&](int chunk, int) {
    body(data.subspan(chunk * kChunk, std::min(kChunk, data.size() - chunk * kChunk)));
  });
}

void bind_runtime(nb::module_& m) {
  using Nodes = std::vector<std::tuple<int, int, std::vector<int>>>;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : available_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def("performance_cores", &performance_cores);
  nb::class_<Runtime>(m, "Runtime")
      .def(
          "__init__",
          [](Runtime* self, int threads, const std::string& kernels, const Nodes& given) {
            std::vector<ThreadPool::Node> nodes;
            for (const auto& [first, end, processors] : given) nodes.push_back({first, end, processors});
            new (self) Runtime(threads, kernels, std::move(nodes));
          },
          nb::arg(), nb::arg(), nb::arg() = Nodes())
      .def_prop_ro("confined", [](const Runtime& self) { return !self.pool.nodes()[0].processors.empty(); })
      .def("place", &placed)
      .def_prop_ro("instruction_set", [](const Runtime& self) { return self.kernels.name; })
      .def_prop_ro("narrow_sums", [](const Runtime& self) { return self.kernels.narrow_sums; })
      .def_prop_ro("threads", [](const Runtime& self) { return self.pool.started(); })
      .def(
          "fill",
          [](Runtime& self, const Array<uint8_t, 1>& data) {
            for_chunks(self, span_of(data), [](std::span<uint8_t> chunk) { std::ranges::fill(chunk, 1); });
          },
          nb::arg().noconvert(), Unlocked())
      .def(
          "read",
          [](Runtime& self, const Array<const uint8_t, 1>& data) {
            std::atomic<uint32_t> total{0};
            for_chunks(self, span_of(data),
                       [&](auto chunk) { total += self.kernels.read(chunk.data(), chunk.size()); });
            return total.load();
          },
          Unlocked());
}

void bind_matrices(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("FLOAT32", Format::kFloat32)
      .value("BFLOAT16", Format::kBFloat16)
      .value("INT8", Format::kInt8)
      .value("INT4", Format::kInt4)
      .value("INT4_ZERO", Format::kInt4Zero)
      .value("FP4", Format::kFp4)
      .value("NON_LINEAR", Format::kNonLinear);
  m.attr("BALANCED_NORM") = kBalancedNorm;
  m.attr("LARGEST_NORM") = kLargestNorm;
  nb::class_<Matrix>(m, "Layout")
      .def("__init__", [](Matrix* self, Format format, int rows, int cols, int group, bool rotated,
                          float max_norm) { new (self) Matrix(lay_out(format, rows, cols, group, rotated, max_norm)); })
      .def_static("of_blocks", [](int type, int rows, int cols,
                                  int stored_cols) { return lay_out_blocks(BlockType{type}, rows, cols, stored_cols); })
      .def_ro("bytes", &Matrix::bytes)
      .def(
          "pack_blocks",
          [](const Matrix& self, Runtime& runtime, const Array<uint8_t, 1>& out, const Array<const uint8_t, 2>& blocks,
             int first) {
            require(out.size() == self.bytes, "the buffer does not fit the layout");
            const int count = rows_of(blocks, 1LL * self.groups * format_of(self.input.type).bytes);
            const std::lock_guard lock(runtime.use);
            return pack_blocks(self, out.data(), blocks.data(), first, count, runtime.pool);
          },
          nb::arg(), nb::arg().noconvert(), nb::arg(), nb::arg(), Unlocked())
      .def(
          "pack_floats",
          [](const Matrix& self, Runtime& runtime, const Array<uint8_t, 1>& out, const Array<const float, 2>& rows,
             int first) {
            require(out.size() == self.bytes, "the buffer does not fit the layout");
            const std::lock_guard lock(runtime.use);
            return pack_floats(self, out.data(), rows.data(), first, rows_of(rows, self.cols), runtime.pool);
          },
          nb::arg(), nb::arg().noconvert(), nb::arg(), nb::arg(), Unlocked())
      .def(
          "pack_codes",
          [](const Matrix& self, Runtime& runtime, const Array<uint8_t, 1>& out, const Array<const uint8_t, 2>& codes,
             const Array<const float, 2>& scales, const std::optional<Array<const uint8_t, 2>>& zeros, int first) {
            require(out.size() == self.bytes && self.group > 0, "the buffer does not fit the layout");
            const int count = rows_of(codes, self.cols), groups = (self.cols + self.group - 1) / self.group;
            require(rows_of(scales, groups) == count && (!zeros || rows_of(*zeros, groups) == count),
                    "scales or zero points do not fit the codes");
            const std::lock_guard lock(runtime.use);
            return pack_codes(self, out.data(), codes.data(), scales.data(), zeros ? zeros->data() : nullptr, first,
                              count, runtime.pool);
          },
          nb::arg(), nb::arg().noconvert(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), Unlocked());
  m.def("largest_norm", [](const Array<const uint8_t, 2>& codes) {
    require_size(codes.shape(1), "an array has the wrong shape");
    return largest_norm(codes.data(), rows_of(codes, codes.shape(1)), static_cast<int>(codes.shape(1)));
  });
  nb::class_<BoundMatrix>(m, "Matrix")
      .def(nb::init<const Matrix&, const Array<const uint8_t, 1>&, int, Tokens>(), nb::arg("layout"), nb::arg("data"),
           nb::arg("hadamard") = 0, nb::arg("order") = Tokens());
}

template <class Cache>
nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> bytes_of(const Cache& cache, int index) {
  const std::span<uint8_t> bytes = cache.bytes_of(index);
  return {bytes.data(), {bytes.size()}, nb::find(cache)};
}

void bind_cache(nb::module_& m) {
  nb::enum_<CacheType>(m, "CacheType")
      .value("FLOAT32", CacheType::kFloat32)
      .value("FLOAT16", CacheType::kFloat16)
      .value("FLOAT8", CacheType::kFloat8)
      .value("INT8", CacheType::kInt8)
      .value("K16V8", CacheType::kK16V8);
  m.attr("PAGE_SLOTS") = kPageSlots;
  nb::class_<KvCache>(m, "KvCache")
      .def(nb::init<int, int, int, int, int, CacheType>())
      .def_static("page_bytes", &KvCache::page_bytes)
      .def("bytes_of", &bytes_of<KvCache>)
      .def("copy", [](KvCache& self, const Tokens& from, const Tokens& to) { self.copy(from, to); });
  nb::class_<ConvShape>(m, "ConvShape").def(nb::init<int, int>());
  nb::class_<DeltaShape>(m, "DeltaShape").def(nb::init<int, int, int, int>());
  nb::class_<StateCache>(m, "StateCache")
      .def(nb::init<std::vector<StateCache::Shape>, int, int, int>())
      .def_static("bytes", &StateCache::bytes)
      .def("bytes_of", &bytes_of<StateCache>)
      .def("advance", [](StateCache& self, int slot, const Tokens& path) { self.advance(slot, path); })
      .def(
          "copy",
          [](StateCache& self, Runtime& runtime, int from, int to) { ops::copy_state(runtime, self, from, to); },
          Unlocked());
}

std::vector<Span> read_spans(const nb::sequence& given) {
  std::vector<Span> spans;
  for (nb::handle item : given) {
    const auto field = [&]<class T>(int index, T& value) {
      if (!nb::try_cast(nb::object(item[index]), value)) throw nb::type_error("a field of a span has the wrong type");
    };
    Span& span = spans.emplace_back();
    field(0, span.tokens), field(1, span.start), field(2, span.pages);
    field(3, span.wanted), field(4, span.parents), field(5, span.adapter);
    if (nb::len(item) > 6) field(6, span.long_rope);
  }
  return spans;
}

std::vector<int64_t> replay(const Tape& tape, Runtime& runtime, const nb::sequence& spans,
                            const std::vector<Array<const float, 2>>& inputs,
                            const std::vector<Array<float, 2>>& outputs) {
  const Batch batch(read_spans(spans));
  const auto pointers = [&]<class T>(const std::vector<Array<T, 2>>& arrays, const std::vector<int>& tensors) {
    require(arrays.size() == tensors.size(), "wrong number of inputs or outputs");
    std::vector<T*> found;
    for (size_t i = 0; i < arrays.size(); ++i) {
      require(rows_of(arrays[i], tape.width(tensors[i])) == tape.row_count(tensors[i], batch), "wrong number of rows");
      found.push_back(arrays[i].data());
    }
    return found;
  };
  const std::vector<const float*> from = pointers(inputs, tape.inputs());
  const std::vector<float*> to = pointers(outputs, tape.outputs());
  const nb::gil_scoped_release unlocked;
  return tape.replay(runtime, batch, from, to, [] {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals()) throw nb::python_error();
  });
}

void bind_tape(nb::module_& m) {
  using Bound = std::shared_ptr<BoundMatrix>;
  using Biases = std::vector<std::array<std::vector<float>, 3>>;
  nb::enum_<Function>(m, "Function")
      .value("IDENTITY", Function::kIdentity)
      .value("SILU", Function::kSilu)
      .value("GELU_TANH", Function::kGeluTanh)
      .value("SIGMOID", Function::kSigmoid)
      .value("SOFTPLUS", Function::kSoftplus)
      .value("TANH", Function::kTanh)
      .value("SIGNED_SQRT", Function::kSignedSqrt);
  nb::class_<ops::CacheLayer>(m, "CacheLayer").def(nb::init<int, int, float, float, bool>());
  nb::class_<ops::Routing>(m, "Routing").def(nb::init<bool, int, bool, bool, std::vector<float>, std::vector<float>>());
  nb::class_<ops::Clamp>(m, "Clamp").def(nb::init<float, float>());
  nb::class_<Tape>(m, "Tape")
      .def(nb::init<>())
      .def("input", &Tape::input)
      .def("constant", [](Tape& self, const Array<const float, 1>& values) { return self.constant(span_of(values)); })
      .def("attach", &Tape::attach)
      .def("attach_states", &Tape::attach_states)
      .def("finish", &Tape::finish)
      .def("width", &Tape::width)
      .def("is_picked", [](const Tape& self, int tensor) { return self.rows(tensor) == Rows::kPicked; })
      .def("embed", [](Tape& self, Bound table) { return ops::embed(self, table); })
      .def("linear", [](Tape& self, int x,
                        const std::vector<Bound>& all) { return ops::linear(self, x, {all.begin(), all.end()}); })
      .def(
          "experts",
          [](Tape& self, int x, int logits, const ops::Routing& routing, const std::vector<std::array<Bound, 3>>& all,
             Function function, const Biases& biases, std::optional<ops::Clamp> clamp) {
            require(biases.empty() || biases.size() == all.size(), "there must be biases for each expert, or none");
            std::vector<ops::Expert> experts;
            for (const auto& [gate, up, down] : all) experts.push_back({gate, up, down, {}});
            for (size_t e = 0; e < biases.size(); ++e) experts[e].biases = biases[e];
            return ops::experts(self, x, logits, routing, std::move(experts), function, clamp);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg() = Biases(), nb::arg().none() = nb::none())
      .def("adapt",
           [](Tape& self, int x, int y, const std::vector<std::optional<std::array<Bound, 2>>>& all) {
             std::vector<std::optional<ops::LowRank>> adapters;
             for (const auto& pair : all)
               adapters.push_back(pair ? std::optional(ops::LowRank{(*pair)[0], (*pair)[1]}) : std::nullopt);
             return ops::adapt(self, x, y, std::move(adapters));
           })
      .def("rms_norm", &ops::rms_norm, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("add", &ops::add)
      .def("activate", &ops::activate)
      .def("gate", &ops::gate)
      .def("join", &ops::join)
      .def("pick", &ops::pick)
      .def("preceding", &ops::preceding)
      .def("angles", &ops::angles, nb::arg(), nb::arg(), nb::arg() = std::vector<float>(), nb::arg() = 0.0f,
           nb::arg() = 1, nb::arg() = 0)
      .def("rotate", &ops::rotate)
      .def("store", &ops::store)
      .def("pool", &ops::pool)
      .def("attend_sparsely", &ops::attend_sparsely)
      .def("attend", &ops::attend, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("convolve",
           [](Tape& self, int layer, int x, const Array<const float, 1>& weights, int dilation, Function function) {
             return ops::convolve(self, layer, x, span_of(weights), dilation, function);
           })
      .def("delta_rule", &ops::delta_rule)
      .def("replay", &replay, nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert());
}

Mask mask_of(const nb::bytes& bits) { return {static_cast<const uint8_t*>(bits.data()), bits.size()}; }

void bind_sampler(nb::module_& m) {
  using Logits = Array<const float, 1>;
  nb::class_<SamplingSettings>(m, "SamplingSettings")
      .def(nb::init<float, int, float, float, uint64_t, uint64_t, float, float, float, std::vector<Scored>, Tokens,
                    int64_t>(),
           nb::arg("temperature"), nb::arg("top_k"), nb::arg("top_p"), nb::arg("min_p"), nb::arg("seed"),
           nb::arg("choice"), nb::arg("repetition_penalty"), nb::arg("presence_penalty"), nb::arg("frequency_penalty"),
           nb::arg("bias"), nb::arg("stop_tokens"), nb::arg("first_stop"))
      .def_ro("temperature", &SamplingSettings::temperature)
      .def_ro("top_k", &SamplingSettings::top_k)
      .def_ro("top_p", &SamplingSettings::top_p)
      .def_ro("min_p", &SamplingSettings::min_p)
      .def_ro("seed", &SamplingSettings::seed)
      .def_ro("choice", &SamplingSettings::choice)
      .def_ro("repetition_penalty", &SamplingSettings::repetition_penalty)
      .def_ro("presence_penalty", &SamplingSettings::presence_penalty)
      .def_ro("frequency_penalty", &SamplingSettings::frequency_penalty)
      .def_ro("bias", &SamplingSettings::bias)
      .def_ro("stop_tokens", &SamplingSettings::stop_tokens)
      .def_ro("first_stop", &SamplingSettings::first_stop);
  nb::class_<Vocabulary>(m, "Vocabulary")
      .def(nb::init<Tokens>())
      .def("widened", [](const Vocabulary& self, const Tokens& more) { return self.widened(more); })
      .def_ro("tokens", &Vocabulary::tokens);
  nb::class_<Sampler>(m, "Sampler")
      .def("__init__", [](Sampler* self, const Runtime& runtime, const SamplingSettings& settings,
                          const Tokens& prompt) { new (self) Sampler(runtime.kernels, settings, prompt); })
      .def(
          "choose",
          [](Sampler& self, const Logits& logits, int top, const nb::bytes& mask) {
            return self.choose(span_of(logits), top, mask_of(mask));
          },
          nb::arg(), nb::arg(), nb::arg() = nb::bytes(""))
      .def("score", [](const Sampler& self, const Logits& logits, int32_t token,
                       int top) { return self.score(span_of(logits), token, top); })
      .def(
          "propose",
          [](const Sampler& self, const Logits& logits, const Tokens& path, const Vocabulary* vocabulary, int count,
             const nb::bytes& mask, float noise_scale) {
            return self.propose(span_of(logits), path, vocabulary, count, mask_of(mask), noise_scale);
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg() = nb::bytes(""), nb::arg() = 1.0f);
}

}  // namespace

namespace outrider::recycle {
void bind(nb::module_& m);
}

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // A model that is still loaded at exit is no leak.
  bind_runtime(m);
  bind_matrices(m);
  bind_cache(m);
  bind_tape(m);
  bind_sampler(m);
  recycle::bind(m);
}
