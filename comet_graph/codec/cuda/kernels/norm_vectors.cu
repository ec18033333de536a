// A norm's per-channel vectors, operation for operation as in reference/norms.py.
#include "norm.cuh"

// Two vectors of one type: floats, or Elements if they are narrow.
struct Pair {
    void *first, *second;
    i64 narrow;

    DEVICE float get(const void* vector, i64 c) const {
        return narrow ? to_float(((const Element*)vector)[c]) : ((const float*)vector)[c];
    }

    DEVICE void move(void* vector, i64 c, float target, float share) const {
        float old = get(vector, c), value = old + (target - old) * share;
        if (narrow) ((Element*)vector)[c] = from_float(value);
        else ((float*)vector)[c] = value;
    }
};

struct TableJob {
    NormTable table;
    Pair found, used, affine, running;  // the last may be null
    float eps, momentum, bessel, step, largest_unit, reach;
};

// A channel to a lane.
KERNEL norm_table(const TableJob job) {
    i64 c = 32 * warp_in_grid() + lane();
    if (c >= job.table.channels) return;
    float found_mean = job.found.get(job.found.first, c), found_variance = job.found.get(job.found.second, c);
    float mean = job.used.get(job.used.first, c), variance = job.used.get(job.used.second, c);
    float weight = job.affine.get(job.affine.first, c), bias = job.affine.get(job.affine.second, c);
    float inverse_std = 1.0f / sqrtf(variance + job.eps), gain = weight * inverse_std;
    float spread = sqrtf(found_variance + job.eps);
    float origin = found_mean, units = spread > job.largest_unit ? job.largest_unit : spread;
    if (job.reach > 0) {
        float sign = __float_as_uint(gain) >> 31 ? -1.0f : 1.0f;
        float distance = sign * (mean - bias / gain - found_mean) / spread;
        origin = found_mean + sign * (distance < job.reach ? fmaxf(distance, -job.reach) : job.reach) * spread;
        units *= sign;
    }
    job.table.at(MEAN, c) = mean;
    job.table.at(VARIANCE, c) = variance;
    job.table.at(INVERSE_STD, c) = inverse_std;
    job.table.at(WEIGHT, c) = weight;
    job.table.at(BIAS, c) = bias;
    job.table.at(GAIN, c) = gain;
    job.table.at(UNITS, c) = units;
    job.table.at(STEP, c) = units * job.step;
    job.table.at(ORIGIN, c) = origin;
    job.table.at(OUTPUT_AT_ORIGIN, c) = (origin - mean) * gain + bias;
    job.table.at(NORMAL_AT_ORIGIN, c) = (origin - mean) * inverse_std;
    job.table.at(SLOPE, c) = job.table.at(OFFSET, c) = 0;
    if (!job.running.first) return;
    job.running.move(job.running.first, c, found_mean, job.momentum);
    job.running.move(job.running.second, c, found_variance * job.bessel, job.momentum);
}

struct CorrectionJob {
    NormTable table;
    const float* sums;  // [2][rows][channels]
    i64 rows;
    Element *weight_grad, *bias_grad;
    float share;
};

// A channel to a warp. The order of the sums is fixed, so that training repeats.
KERNEL norm_correction(const CorrectionJob job) {
    i64 c = warp_in_grid(), channels = job.table.channels;
    if (c >= channels) return;
    float products = 0, total = 0;
#pragma unroll 4
    for (i64 row = lane(); row < job.rows; row += 32) {
        products += job.sums[row * channels + c];
        total += job.sums[(job.rows + row) * channels + c];
    }
#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
        products += __shfl_xor_sync(ALL, products, distance);
        total += __shfl_xor_sync(ALL, total, distance);
    }
    if (lane() > 0) return;
    float factor = job.table.at(GAIN, c) * -job.share;
    job.weight_grad[c] = from_float(products);
    job.bias_grad[c] = from_float(total);
    job.table.at(SLOPE, c) = job.share == 0 ? 0.0f : factor * products;
    job.table.at(OFFSET, c) = job.share == 0 ? 0.0f : factor * total;
}
