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
    i64 group;
    float eps, momentum, bessel, step, largest_unit, reach;
};

// The moments of channel c's group.
DEVICE void pool(const TableJob& job, i64 c, float& mean, float& variance) {
    i64 first = c - c % job.group;
    double means = 0, squares = 0;
    for (i64 i = first; i < first + job.group; ++i) means += job.used.get(job.used.first, i);
    mean = means / job.group;
    for (i64 i = first; i < first + job.group; ++i) {
        float distance = job.used.get(job.used.first, i) - mean;
        squares += job.used.get(job.used.second, i) + distance * distance;
    }
    variance = squares / job.group;
}

// A channel to a lane.
KERNEL norm_table(const TableJob job) {
    i64 c = 32 * warp_in_grid() + lane();
    if (c >= job.table.channels) return;
    float found_mean = job.found.get(job.found.first, c), found_variance = job.found.get(job.found.second, c);
    float mean = job.used.get(job.used.first, c), variance = job.used.get(job.used.second, c);
    if (job.group > 1) pool(job, c, mean, variance);
    float weight = job.affine.get(job.affine.first, c), bias = job.affine.get(job.affine.second, c);
    float inverse_std = 1.0f / sqrtf(variance + job.eps), gain = weight * inverse_std;
    float spread = sqrtf(found_variance + job.eps);
    float own = sqrtf(variance + job.eps), origin = found_mean, units = spread > own ? own : spread;
    units = units > job.largest_unit ? job.largest_unit : units;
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
    i64 group;
    float share;
};

// A group of channels to a warp. The order of the sums is fixed, so that training repeats.
KERNEL norm_correction(const CorrectionJob job) {
    i64 first = warp_in_grid() * job.group, channels = job.table.channels;
    if (first >= channels) return;
    float slope = 0, offset = 0;
#pragma unroll 1
    for (i64 c = first; c < first + job.group; ++c) {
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
        float factor = job.table.at(GAIN, c) * -job.share;
        slope += factor * products;
        offset += factor * total;
        if (lane() > 0) continue;
        job.weight_grad[c] = from_float(products);
        job.bias_grad[c] = from_float(total);
    }
    for (i64 c = first + lane(); c < first + job.group; c += 32) {
        job.table.at(SLOPE, c) = job.share == 0 ? 0.0f : slope / job.group;
        job.table.at(OFFSET, c) = job.share == 0 ? 0.0f : offset / job.group;
    }
}
