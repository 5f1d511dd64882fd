#pragma once

// The CPU's form of each of Backend's functions.

#include "runtime/kernels/backend.h"

namespace koila::cpu {

void map(const MapPass& pass);
void launch(const GridKernel& kernel, const Grid& grid);
void softmax(const Softmax& work);
void topk(const Topk& work);
void multiply(const Product& product, bool fast);
/// False, with nothing done, but for float32 on a processor with AVX2.
bool float_multiply(const Product& product);
int product_threads(const Product& product);
/// Among how many threads to share out whole matrices. With 1, threads work within each matrix.
int batch_shares(const Product& product);

/// The scratch that a convolution may take, unless it makes whole patches.
std::int64_t allowance_for(const Convolution& conv);
/// False, with nothing done, but for float32 within that allowance.
bool float_convolve(const Convolution& conv);

/// These return false, with nothing done, if oneDNN has no fast form within its scratch bound.
bool onednn_multiply(const Product& product);
bool onednn_convolve(const Convolution& conv);

}  // namespace koila::cpu
