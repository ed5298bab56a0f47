// The passes of native/src/coefficients.rs, on batches of rows modulo one prime. A thread works on one column of a row.
#include "modulus.cuh"

// Takes integers of up to 2^50 times the prime, as a truncated GEMM leaves them, and a centred factor.
__device__ inline double plus_multiple(Modulus q, double sum, double x, double factor) {
    return q.reduce(sum + q.mul(q.reduce(x), factor));
}

// The targets' own residues count only if they are `kept`.
extern "C" __global__ void add_multiple(Modulus q, Word columns, Batch sources, double factor, Word kept, Batch targets) {
    if (own_position() >= columns) return;
    double* target = targets[blockIdx.x] + own_position();
    *target = plus_multiple(q, kept ? *target : 0.0, sources[blockIdx.x][own_position()], factor);
}

// Target i is the sum of the products of the `terms` rows from i·terms on.
extern "C" __global__ void sum_products(Modulus q, Word terms, Batch xs, Batch ys, Batch targets) {
    double sum = 0.0;
    for (Word i = blockIdx.x * terms; i < (blockIdx.x + 1) * terms; i++)
        sum = plus_multiple(q, sum, xs[i][own_position()], q.reduce(ys[i][own_position()]));
    targets[blockIdx.x][own_position()] = sum;
}

// Substitutes X^exponent for X. Each odd exponent serves that many `rows`.
extern "C" __global__ void substitute(Word degree, const Word* exponents, Word rows, Batch sources, Batch targets) {
    Word power = own_position() * exponents[blockIdx.x / rows];
    double value = sources[blockIdx.x][own_position()];
    targets[blockIdx.x][power & (degree - 1)] = power & degree ? -value : value;
}

// The coefficient of X^shift·x at this column of a row of polynomials, for a shift between -N and N.
__device__ inline double shifted(const double* row, Word degree, Word column, Word shift) {
    Word position = column & (degree - 1), power = position - shift;
    double value = row[column - position + (power & (degree - 1))];
    return power & degree ? -value : value;
}

// One stage of the transpose's Tweak, on the N/2 pairs of rows that lie `half` apart. The targets are other memory.
extern "C" __global__ void tweak_stage(
    Modulus q, Word bits, Word columns, Word half, Word inverse, Batch sources, Batch targets) {
    Word column = own_position(), degree = 1LL << bits, block = blockIdx.x / half, low = blockIdx.x + block * half;
    if (column >= columns) return;
    Word shift = reverse_bits(degree / (2 * half) + block, bits);
    const double *x = sources[low], *y = sources[low + half];
    double addend = inverse ? y[column] : shifted(y, degree, column, shift);
    double difference =
        inverse ? shifted(x, degree, column, -shift) - shifted(y, degree, column, -shift) : x[column] - addend;
    targets[low][column] = q.reduce(x[column] + addend);
    targets[low + half][column] = q.reduce(difference);
}

struct SourcePrime {
    Modulus q;
    double factor, fraction;
};

// The `Conversion` from that many `primes` to others. Both batches are by prime and row, and the weights by target.
extern "C" __global__ void change_modulus(const SourcePrime* from, Word primes, const Modulus* to,
                                          const double* weights, Word columns, Batch sources, Batch targets) {
    if (own_position() >= columns) return;
    Modulus q = to[blockIdx.z];
    weights += blockIdx.z * (primes + 1);
    double sum = 0.0, fractions = 0.0;
    for (Word i = 0; i < primes; i++) {
        double y = from[i].q.mul_reduced(sources[i * gridDim.x + blockIdx.x][own_position()], from[i].factor);
        sum = plus_multiple(q, sum, y, weights[i]);
        fractions = fma(y, from[i].fraction, fractions);
    }
    Word row = (Word)blockIdx.z * gridDim.x + blockIdx.x;
    targets[row][own_position()] = plus_multiple(q, sum, rint(fractions), weights[primes]);
}
