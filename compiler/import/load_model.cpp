#include "compiler/import/load_model.h"

#include "compiler/import/torch/exported.h"
#include "compiler/import/torch/script.h"
#include "runtime/io/mapped_file.h"
#include "runtime/support/fail.h"

#ifndef KOILA_WITHOUT_ONNX
#include "compiler/import/onnx/import.h"
#endif

namespace koila {
namespace {

constexpr std::string_view kSaveTheModel =
    "Save the model with torch.onnx.export, torch.export.save or torch.jit.save";

/// A pickle that names a module's internals holds a whole module.
[[noreturn]] void refuse_pickle(std::string_view pickle) {
  if (pickle.substr(0, 1 << 20).find("_forward_hooks") != std::string_view::npos) {
    fail(
        "this is a pickled module from torch.save, which only the Python code that defines it can "
        "run. ",
        kSaveTheModel);
  }
  fail("this is a state_dict or checkpoint from torch.save: it has weights, and no computation. ",
       kSaveTheModel);
}

Graph import_archive(const Blob& file, const ImportOptions& options) {
  const Archive archive(file);
  if (archive.has("archive_format")) return import_exported(archive, options);
  if (archive.has("constants.pkl")) return import_script(file, options);
  if (archive.has("data.pkl")) refuse_pickle(text_of(archive.read("data.pkl")));
  if (archive.has("serialized_exported_program.json")) {
    fail("this is an exported program of an old format. Save it with PyTorch 2.9 or later");
  }
  fail(kForeignArchive);
}

/// Files that people take for models, by how they start.
void refuse_known_kinds(std::string_view text) {
  const auto has_at = [&](std::size_t offset, std::string_view mark) {
    return text.size() >= offset && text.substr(offset).starts_with(mark);
  };
  if (text.empty()) fail("the file is empty");
  if (has_at(0, "version https://git-lfs")) {
    fail("this is a Git LFS pointer, not the model itself. Fetch it with `git lfs pull`");
  }

  if (has_at(6, std::string_view("\0\0{", 3)))
    fail("this is a safetensors file: it has weights, and no computation. ", kSaveTheModel);
  if (text[0] == '\x80') refuse_pickle(text);
  if (has_at(0, "\x89HDF") || has_at(4, "TFL3"))
    fail("this is a Keras or TensorFlow Lite file. Convert it with tf2onnx");
  if (has_at(0, "GGUF"))
    fail("this is a GGUF file: it has weights, and no computation. ", kSaveTheModel);
  if (has_at(0, "\x1f\x8b")) fail("this is a gzip archive. Unpack it first");
  if (has_at(0, "<")) fail("this is a web page, not a model. Download the file from its raw link");
  if (has_at(0, "{")) fail("this is JSON, such as a plan or a configuration, and not a model");
}

Graph import_file(const Blob& file, const std::filesystem::path& path,
                  const ImportOptions& options) {
  const std::string_view text = text_of(file);
  if (text.starts_with("PK")) return import_archive(file, options);
  // An ONNX file starts with the tag of its first field, which the length of a header could equal.
  if (!text.starts_with('\x08') || text.substr(0, 9).ends_with('{')) refuse_known_kinds(text);
  if (!text.starts_with('\x08')) fail("this is not an ONNX, TorchScript or torch.export file");
#ifdef KOILA_WITHOUT_ONNX
  fail(path.filename().string(),
       " is an ONNX file, and this build of Koila has no ONNX. Save the model with "
       "torch.export.save, or build Koila where CMake finds ONNX and protobuf");
#else
  return import_onnx(parse_onnx(file, path), options);
#endif
}

}  // namespace

Graph load_model(const std::filesystem::path& path, const ImportOptions& options) {
  const auto file = std::make_shared<const MappedFile>(path);
  try {
    return import_file({file->bytes(), file}, path, options);
  } catch (const Error& error) {
    fail(path.string(), ": ", error.what());
  }
}

}  // namespace koila
