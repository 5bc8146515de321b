// Every weight format. A launcher names one as the setting `Format`, and format.cuh says what it provides.
#pragma once
#include "gemm/formats/eight_bit.cuh"
#include "gemm/formats/fp4.cuh"
#include "gemm/formats/int4.cuh"
