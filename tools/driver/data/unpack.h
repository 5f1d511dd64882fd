#pragma once

// Brings arrays into the one form whose rows are quick to read: not compressed, and in C order.
// Each holds a few MiB at a time.

#include <filesystem>
#include <memory>

#include "runtime/io/mapped_file.h"
#include "runtime/io/stored_array.h"
#include "runtime/io/zip.h"
#include "tools/driver/data/scratch_file.h"

namespace koila {

/// An array that holds some or all of an input's rows.
struct Shard {
  std::shared_ptr<const InputFile> file;
  StoredArray array;
  std::filesystem::path source;              // the user's file, of which `file` may hold a copy
  std::shared_ptr<const MappedFile> mapped;  // `file`, if it is mapped
};

/// The array of a member of a .npz file. Throws Error unless that matches its CRC.
Shard unpack_member(const std::shared_ptr<const InputFile>& file, const ZipMember& member,
                    ScratchFile& scratch);

/// The shard itself, if it is in C order, or else a copy that is.
Shard in_c_order(Shard shard, ScratchFile& scratch);

}  // namespace koila
