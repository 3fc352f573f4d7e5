/*
 * Times and checks MPI's collectives, out of place, by the method of
 * `weft bench`.
 *
 *   mpicc -O2 -o mpi_bench mpi_bench.c
 *   mpirun -n 2 ./mpi_bench [--rewrite] [--bfloat16] LOOP_SECONDS LOOPS allreduce:8 allgather:65536 ...
 *
 * For each COLLECTIVE:BYTES, rank 0 prints the microseconds a call: the slowest
 * rank's mean over a loop of back-to-back calls, median of LOOPS loops. Beside
 * them it prints the busiest rank's microseconds of processor time a call, in the
 * last loop. Every rank checks every element after each loop.
 */
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define FIRST_WARMUP 1.5 /* of a loop's time, for each collective's first size */
#define LATER_WARMUP 0.15
#define MAX_CALLS (1L << 24)
#define MAX_LOOPS 1000
#define PERIOD 1021
#define ALL_RANKS (-1)
#define WORLD MPI_COMM_WORLD

#if !defined(BFLOAT16) && defined(MPIX_BFLOAT16)
#define BFLOAT16 MPIX_BFLOAT16
#endif

enum collective { ALLREDUCE, REDUCE, BROADCAST, PINGPONG, BARRIER, ALLGATHER, REDUCESCATTER, ALLTOALL, KINDS };

static const char *const names[KINDS] = {"allreduce", "reduce",    "broadcast",     "pingpong",
                                         "barrier",   "allgather", "reducescatter", "alltoall"};

static int rank, ranks;
static MPI_Datatype type;
static int width = sizeof(float); /* of an element */
static int rewrite;               /* the inputs before each call, and time the calls one by one */
static char *in, *out;
static char (*patterns)[PERIOD * sizeof(float)]; /* of this rank's input blocks */
/* Changes every input, so that an earlier result is a wrong one. */
static int generation;

struct cell {
    enum collective kind;
    int count; /* elements in a block */
};

static void die(const char *what, const char *detail) {
    fprintf(stderr, "rank %d: %s: %s\n", rank, what, detail);
    MPI_Abort(WORLD, 1);
    exit(1);
}

static int blocks(enum collective kind) { return kind >= ALLGATHER ? ranks : 1; }

static struct cell parse_cell(const char *arg) {
    char name[16], extra;
    long long bytes;
    if (sscanf(arg, "%15[a-z]:%12lld%c", name, &bytes, &extra) == 2 && bytes >= 0 && bytes / width <= INT_MAX)
        for (enum collective kind = 0; kind < KINDS; kind++)
            if (!strcmp(name, names[kind])) {
                int count = (int)(bytes / width / blocks(kind));
                return (struct cell){kind, kind == BARRIER ? 0 : count ? count : bytes > 0};
            }
    die("not COLLECTIVE:BYTES", arg);
    return (struct cell){0};
}

/* Inputs are small whole numbers, so a sum is exact in any order. */
static int input(int origin, int block, int i) {
    return (i + 7 * block + 3 * origin + generation) % (type == MPI_FLOAT ? 251 : 256 / ranks) + 1;
}

static void make_pattern(char *pattern, int origin, int block) {
    for (int i = 0; i < PERIOD; i++) {
        float value = 0;
        for (int r = 0; r < ranks; r++)
            value += origin == r || origin == ALL_RANKS ? (float)input(r, block, i) : 0;
        /* A bfloat16 is the upper half of a float, which lies last. */
        memcpy(pattern + i * width, (char *)&value + sizeof value - width, (size_t)width);
    }
}

static size_t period_bytes(long left) { return (size_t)(width * (left < PERIOD ? left : PERIOD)); }

static void expect(struct cell c, int at, int origin, int block) {
    char pattern[sizeof *patterns];
    make_pattern(pattern, origin, block);
    for (long i = 0; i < c.count; i += PERIOD)
        if (memcmp(out + ((long)at * c.count + i) * width, pattern, period_bytes(c.count - i)))
            die("wrong result", names[c.kind]);
}

static int input_blocks(enum collective kind) {
    return kind == BROADCAST ? rank == 0 : kind == ALLGATHER ? 1 : blocks(kind);
}

static void write_inputs(struct cell c) {
    char *to = c.kind == BROADCAST ? out : in;
    for (long b = 0; b < input_blocks(c.kind); b++)
        for (long i = 0; i < c.count; i += PERIOD)
            memcpy(to + (b * c.count + i) * width, patterns[b], period_bytes(c.count - i));
}

static void new_inputs(struct cell c) {
    generation++;
    for (int b = 0; b < input_blocks(c.kind); b++)
        make_pattern(patterns[b], rank, b);
    write_inputs(c);
}

static void check(struct cell c) {
    if (c.kind == ALLREDUCE || (c.kind == REDUCE && rank == 0))
        expect(c, 0, ALL_RANKS, 0);
    else if (c.kind == REDUCESCATTER)
        expect(c, 0, ALL_RANKS, rank);
    else if (c.kind == BROADCAST)
        expect(c, 0, 0, 0);
    else if (c.kind == PINGPONG && (rank ^ 1) < ranks)
        expect(c, 0, rank & ~1, 0);
    else if (c.kind == ALLGATHER || c.kind == ALLTOALL)
        for (int peer = 0; peer < ranks; peer++)
            expect(c, peer, peer, c.kind == ALLTOALL ? rank : 0);
}

/* All pairs of neighbours make round trips at once. An odd rank out rests. */
static void round_trip(int count) {
    int peer = rank ^ 1;
    if (peer == ranks)
        return;
    if (rank < peer)
        MPI_Send(in, count, type, peer, 0, WORLD);
    MPI_Recv(out, count, type, peer, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank > peer)
        MPI_Send(out, count, type, peer, 0, WORLD);
}

#define REPEAT(call)                 \
    for (long i = 0; i < calls; i++) \
        call;                        \
    break

/* This is all that is timed. */
static void repeat(struct cell c, long calls) {
    int n = c.count;
    switch (c.kind) {
    case ALLREDUCE: REPEAT(MPI_Allreduce(in, out, n, type, MPI_SUM, WORLD));
    case REDUCE: REPEAT(MPI_Reduce(in, out, n, type, MPI_SUM, 0, WORLD));
    case BROADCAST: REPEAT(MPI_Bcast(out, n, type, 0, WORLD));
    case ALLGATHER: REPEAT(MPI_Allgather(in, n, type, out, n, type, WORLD));
    case REDUCESCATTER: REPEAT(MPI_Reduce_scatter_block(in, out, n, type, MPI_SUM, WORLD));
    case ALLTOALL: REPEAT(MPI_Alltoall(in, n, type, out, n, type, WORLD));
    case PINGPONG: REPEAT(round_trip(n));
    default: REPEAT(MPI_Barrier(WORLD));
    }
}

/* The slowest rank's seconds a call, the same on all ranks. */
struct timing {
    double in_call, elapsed; /* the second with any rewriting of inputs */
};

static struct timing time_calls(struct cell c, long calls) {
    long batch = rewrite ? 1 : calls;
    double in_call = 0, begin = MPI_Wtime();
    for (long done = 0; done < calls; done += batch) {
        if (rewrite)
            write_inputs(c);
        MPI_Barrier(WORLD);
        double start = MPI_Wtime();
        repeat(c, batch);
        in_call += MPI_Wtime() - start;
    }
    double slowest[2] = {in_call, rewrite ? MPI_Wtime() - begin : in_call};
    MPI_Allreduce(MPI_IN_PLACE, slowest, 2, MPI_DOUBLE, MPI_MAX, WORLD);
    return (struct timing){slowest[0] / (double)calls, slowest[1] / (double)calls};
}

static int by_value(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double measure(struct cell c, double warmup, double loop_seconds, int loops, double *cpu) {
    /* The first call opens connections and faults pages in: discard it. Then
     * double the loop until it is long enough to size the timed loops by. */
    new_inputs(c);
    time_calls(c, 1);
    double each, seconds[MAX_LOOPS];
    for (long calls = 1;; calls *= 2) {
        each = time_calls(c, calls).elapsed;
        if (each * (double)calls >= warmup * loop_seconds || calls >= MAX_CALLS)
            break;
    }
    for (int i = 0; i < loops; i++) {
        new_inputs(c);
        long calls = each * MAX_CALLS > loop_seconds ? (long)(loop_seconds / each) + 1 : MAX_CALLS;
        clock_t before = clock();
        struct timing took = time_calls(c, calls);
        *cpu = (double)(clock() - before) / CLOCKS_PER_SEC / (double)calls;
        seconds[i] = took.in_call;
        each = took.elapsed;
        check(c);
    }
    MPI_Allreduce(MPI_IN_PLACE, cpu, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    qsort(seconds, (size_t)loops, sizeof seconds[0], by_value);
    return (seconds[loops / 2] + seconds[(loops - 1) / 2]) / 2 / (c.kind == PINGPONG ? 2 : 1);
}

static void set_option(const char *name) {
    if (!strcmp(name, "--rewrite")) {
        rewrite = 1;
#ifdef BFLOAT16
    } else if (!strcmp(name, "--bfloat16")) {
        type = (MPI_Datatype)BFLOAT16;
        width = 2;
#endif
    } else {
        die("no such option with this library", name);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    type = MPI_FLOAT;
    for (; argc > 1 && argv[1][0] == '-'; argc--, argv++)
        set_option(argv[1]);
    int loops = argc > 3 ? atoi(argv[2]) : 0;
    if (loops < 1 || loops > MAX_LOOPS)
        die("usage", "mpi_bench [--rewrite] [--bfloat16] LOOP_SECONDS LOOPS COLLECTIVE:BYTES...");

    size_t most = sizeof(float);
    for (int a = 3; a < argc; a++) {
        struct cell c = parse_cell(argv[a]);
        size_t bytes = (size_t)width * (size_t)c.count * (size_t)blocks(c.kind);
        most = bytes > most ? bytes : most;
    }
    patterns = calloc((size_t)ranks, sizeof *patterns);
    if (!patterns || posix_memalign((void **)&in, 4096, most) || posix_memalign((void **)&out, 4096, most))
        die("no memory", "choose a smaller size");

    enum collective last = KINDS;
    for (int a = 3; a < argc; a++) {
        struct cell c = parse_cell(argv[a]);
        double cpu, seconds = measure(c, c.kind == last ? LATER_WARMUP : FIRST_WARMUP, atof(argv[1]), loops, &cpu);
        last = c.kind;
        if (rank == 0) {
            printf("%.4f %.4f\n", seconds * 1e6, cpu * 1e6);
            fflush(stdout);
        }
    }
    MPI_Finalize();
    return 0;
}
