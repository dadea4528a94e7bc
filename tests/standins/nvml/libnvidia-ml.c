/* A stand-in for libnvidia-ml.so.1, for the real pynvml to load. Its numbers are made up.
 *
 * STANDIN_GPUS        kinds, comma-separated: "rtx4090,h100,lost"
 * STANDIN_INIT_ERROR  the code that nvmlInit fails with
 * STANDIN_OTHER_PID   a process that is on every GPU
 * STANDIN_PIDS        up to 256 processes, comma-separated, dealt round the GPUs; each uses 10% of its GPU
 * STANDIN_NO_PROCESS_LIST  the driver will not list processes
 * STANDIN_USED_MIB    the memory in use on each GPU, comma-separated
 * STANDIN_INIT_FILE   is created when nvmlInit is called
 * STANDIN_WORKER_FILE a file with the PID of a process that is on every GPU while it lives
 * STANDIN_CALLS_FILE  gets one line for each call that answers "not supported"
 * STANDIN_LOST_FILE   GPU 0 falls off the bus while this file exists
 * STANDIN_THROTTLE    the clock event mask; STANDIN_BUSY, the busy percentage
 * STANDIN_MEMORY_BUSY the memory controller's load
 * STANDIN_HANG_FILE   every call for GPU 1 hangs while this file exists
 * STANDIN_MUTE_FILE   the temperature sensors fail while this file exists
 * STANDIN_INIT_DELAY_S  how long nvmlInit takes; with STANDIN_VARY, load and power wander as on a busy server
 * Built with -DOLD_DRIVER, it lacks the calls that drivers before 510 lack.
 */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef unsigned int uint;
typedef unsigned long long u64;
enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, DENIED = 4, NOT_FOUND = 6, TOO_SMALL = 7, LOST = 15, UNKNOWN = 999 };
#define MIB (1024ULL * 1024)

typedef struct {
    const char *kind, *name;
    uint mib, bus_bits, memory_mhz, watts, limit_watts;
    int gpm, mig, error, capability;
} Kind;

static const Kind KINDS[] = {
    {"rtx4090", "NVIDIA GeForce RTX 4090", 24564, 384, 10501, 318, 450},
    {"rtx3080-12", "NVIDIA GeForce RTX 3080", 12288, 384, 9501, 200, 350},
    {"v100", "Tesla V100-SXM2-32GB", 32768, 4096, 877, 200, 300, .capability = 70},
    {"p40", "Tesla P40", 24576, 384, 3615, 150, 250, .capability = 61},
    {"a100", "NVIDIA A100-SXM4-80GB", 81920, 5120, 1593, 250, 400},
    {"h100", "NVIDIA H100 80GB HBM3", 81559, 5120, 2619, 410, 700, .gpm = 1},
    {"h100-mig", "NVIDIA H100 80GB HBM3", 81559, 5120, 2619, 150, 700, .gpm = 1, .mig = 1},
    {"gb10", "NVIDIA GB10", 0, 0, 0, 40, 0},
    {"laptop", "NVIDIA GeForce RTX 4090 Laptop GPU", 16376, 256, 9001, 593, 150},
    {"garbled", "\xf8\x95\xa0\x81\x8e", 8192, 256, 7001, 100, 220},
    {"markup", "[/bold]\x1b[31m evil", 8192, 256, 7001, 100, 220},
    {"lost", "NVIDIA L4", 23034, 192, 6251, 0, 72, .error = LOST},
    {"dead", "NVIDIA L4", 23034, 192, 6251, 0, 72, .error = UNKNOWN},
    {"denied", "NVIDIA L4", 23034, 192, 6251, 0, 72, .error = DENIED},
};

typedef struct { const Kind *kind; uint index; int slice; } Device;
static Device devices[16][3]; /* a card, then its two slices */
static uint count;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static long setting(const char *name, long otherwise) {
    return getenv(name) ? strtol(getenv(name), NULL, 0) : otherwise;
}

/* The numbers of a comma-separated setting, and how many there are. */
static uint numbers(const char *name, long out[256]) {
    uint n = 0;
    for (char *at = getenv(name); at && *at && n < 256; at += *at != 0) out[n++] = strtol(at, &at, 10);
    return n;
}

static int unsupported(const char *call) {
    FILE *log = getenv("STANDIN_CALLS_FILE") ? fopen(getenv("STANDIN_CALLS_FILE"), "a") : NULL;
    if (log) fprintf(log, "%s\n", call), fclose(log);
    return UNSUPPORTED;
}

static int exists(const char *name) { return getenv(name) && access(getenv(name), F_OK) == 0; }

/* From 0.8 to 1, changing slowly, with a little noise. */
static double wander(uint index) {
    if (!getenv("STANDIN_VARY")) return 1;
    long phase = (long)(now() * 10 + 70 * index) % 600;
    return 0.8 + 0.17 * labs(phase - 300) / 300 + 0.03 * rand() / RAND_MAX;
}

static int fault(const Device *d) {
    while (d->index == 1 && exists("STANDIN_HANG_FILE")) usleep(20000);
    const char *file = getenv("STANDIN_LOST_FILE");
    return file && d->index == 0 && access(file, F_OK) == 0 ? LOST : d->kind->error;
}

static uint worker(void) {
    uint pid = 0;
    FILE *file = getenv("STANDIN_WORKER_FILE") ? fopen(getenv("STANDIN_WORKER_FILE"), "r") : NULL;
    if (file) {
        if (fscanf(file, "%u", &pid) != 1) pid = 0;
        fclose(file);
    }
    return pid && kill(pid, 0) == 0 ? pid : 0;
}

#define IS(d, name) (strcmp((d)->kind->kind, name) == 0)
#define NEED(d, supported) if (fault(d)) return fault(d); if (!(supported)) return unsupported(__func__)

int nvmlInitWithFlags(uint flags) {
    char list[512];
    if (getenv("STANDIN_INIT_FILE")) fclose(fopen(getenv("STANDIN_INIT_FILE"), "w"));
    sleep(setting("STANDIN_INIT_DELAY_S", 0));
    if (getenv("STANDIN_INIT_ERROR")) return setting("STANDIN_INIT_ERROR", 0);
    snprintf(list, sizeof list, "%s", getenv("STANDIN_GPUS") ? getenv("STANDIN_GPUS") : "");
    count = 0;
    for (char *word = strtok(list, ","); word && count < 16; word = strtok(NULL, ","), count++)
        for (uint k = 0; k < sizeof KINDS / sizeof *KINDS; k++)
            if (strcmp(word, KINDS[k].kind) == 0)
                for (int part = 0; part < 3; part++) devices[count][part] = (Device){&KINDS[k], count, part};
    return OK;
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, uint size) { snprintf(out, size, "580.0"); return OK; }
int nvmlDeviceGetCount_v2(uint *out) { *out = count; return OK; }

int nvmlDeviceGetHandleByIndex_v2(uint index, Device **out) {
    if (index >= count) return INVALID;
    *out = devices[index];
    return IS(*out, "denied") ? DENIED : OK;
}

int nvmlDeviceGetName(Device *d, char *out, uint size) {
    snprintf(out, size, "%s%s", d->kind->name, d->slice == 1 ? " MIG 3g.40gb" : d->slice ? " MIG 1g.10gb" : "");
    return OK;
}

int nvmlDeviceGetUUID(Device *d, char *out, uint size) {
    snprintf(out, size, "%s-0000000%d-aaaa-bbbb-cccc-%012x", d->slice ? "MIG" : "GPU", d->slice, d->index);
    return OK;
}

typedef struct { char legacy[16]; uint domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
int nvmlDeviceGetPciInfo_v3(Device *d, Pci *out) { *out = (Pci){.bus = 0x1a + d->index}; return OK; }

static u64 total_bytes(Device *d) { return (d->slice == 1 ? 40448 : d->slice ? 9984 : d->kind->mib) * MIB; }
static u64 used_bytes(Device *d) {
    long mib[256];
    return ((d->index < numbers("STANDIN_USED_MIB", mib) ? mib[d->index] : 1024) + (worker() ? 5120 : 0)) * MIB;
}

int nvmlDeviceGetMemoryInfo(Device *d, u64 out[3]) {
    NEED(d, d->kind->mib);
    out[0] = total_bytes(d), out[2] = used_bytes(d) + 500 * MIB, out[1] = out[0] - out[2];
    return OK;
}

int nvmlDeviceGetUtilizationRates(Device *d, uint out[2]) {
    NEED(d, !d->kind->mig);
    out[0] = setting("STANDIN_BUSY", 97) * wander(d->index), out[1] = setting("STANDIN_MEMORY_BUSY", 55);
    return OK;
}

int nvmlDeviceGetPowerUsage(Device *d, uint *out) { NEED(d, 1); *out = d->kind->watts * 1000 * wander(d->index) - 7000; return OK; }
int nvmlDeviceGetEnforcedPowerLimit(Device *d, uint *out) {
    NEED(d, d->kind->limit_watts);
    *out = d->kind->limit_watts * 1000;
    return OK;
}
int nvmlDeviceGetTotalEnergyConsumption(Device *d, u64 *out) { NEED(d, 1); *out = now() * d->kind->watts * 1000; return OK; }
int nvmlDeviceGetTemperature(Device *d, int sensor, uint *out) {
    NEED(d, 1);
    *out = 61 + d->index;
    return exists("STANDIN_MUTE_FILE") ? UNKNOWN : OK;
}
int nvmlDeviceGetMemoryBusWidth(Device *d, uint *out) { NEED(d, d->kind->bus_bits); *out = d->kind->bus_bits; return OK; }

int nvmlDeviceGetMaxClockInfo(Device *d, int clock, uint *out) {
    NEED(d, clock == 1 || d->kind->memory_mhz);
    *out = clock == 1 ? 2000 : d->kind->memory_mhz;
    return OK;
}

int nvmlDeviceGetClockInfo(Device *d, int clock, uint *out) {
    NEED(d, clock == 1 || d->kind->memory_mhz);
    *out = clock == 1 ? 1500 : d->kind->memory_mhz;
    return OK;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device *d, u64 *out) { NEED(d, 1); *out = setting("STANDIN_THROTTLE", 1); return OK; }

typedef struct { uint pid; u64 bytes; uint gpu_instance, compute_instance; } Process;
int nvmlDeviceGetComputeRunningProcesses_v2(Device *d, uint *size, Process *out) {
    Process all[258];
    long pids[256];
    uint n = 0, room = *size;
    NEED(d, !getenv("STANDIN_NO_PROCESS_LIST"));
    for (uint i = d->index, listed = numbers("STANDIN_PIDS", pids); i < listed; i += count)
        all[n++] = (Process){pids[i], (100 + i) * MIB};
    if (getenv("STANDIN_OTHER_PID")) all[n++] = (Process){setting("STANDIN_OTHER_PID", 0), 1024 * MIB};
    if (worker()) all[n++] = (Process){worker(), 5120 * MIB};
    *size = n;
    if (n > room) return TOO_SMALL;
    if (n) memcpy(out, all, n * sizeof *all);
    return OK;
}

typedef struct { uint pid; u64 stamp; uint sm, memory, encoder, decoder; } ProcessSample;
int nvmlDeviceGetProcessUtilization(Device *d, ProcessSample *out, uint *size, u64 since) {
    long pids[256];
    uint n = 0;
    NEED(d, !d->kind->mig);
    for (uint i = d->index, listed = numbers("STANDIN_PIDS", pids); i < listed; i += count, n++)
        if (out && n < *size) out[n] = (ProcessSample){pids[i], time(NULL) * 1000000ULL, 10, 5};
    int fits = out && n <= *size;
    *size = n;
    return !n ? NOT_FOUND : fits ? OK : TOO_SMALL;
}

int nvmlDeviceGetMigMode(Device *d, uint *current, uint *pending) {
    NEED(d, d->kind->gpm);
    *current = d->kind->mig, *pending = 1;
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(Device *d, uint *out) { *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, uint slot, Device **out) {
    if (slot != 0 && slot != 2) return NOT_FOUND;
    *out = d + 1 + slot / 2;
    return OK;
}
int nvmlDeviceGetGpuInstanceId(Device *d, uint *out) { *out = d->slice; return OK; }
int nvmlDeviceGetAttributes_v2(Device *d, uint *out) { out[0] = d->slice == 1 ? 60 : 16; return OK; }

#ifndef OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, uint *size, Process *out) {
    return nvmlDeviceGetComputeRunningProcesses_v2(d, size, out);
}
int nvmlDeviceGetCurrentClocksEventReasons(Device *d, u64 *out) { return nvmlDeviceGetCurrentClocksThrottleReasons(d, out); }
int nvmlDeviceGetTemperatureV(Device *d, uint out[3]) { return nvmlDeviceGetTemperature(d, 0, &out[2]); }

typedef struct { uint version; u64 total, reserved, free, used; } Memory2;
int nvmlDeviceGetMemoryInfo_v2(Device *d, Memory2 *out) {
    NEED(d, d->kind->mib);
    if (out->version != 0x02000028) return 25;
    if (d->kind->mig && !d->slice) return DENIED;
    out->total = total_bytes(d), out->reserved = 500 * MIB, out->used = used_bytes(d);
    out->free = out->total - out->reserved - out->used;
    return OK;
}

typedef struct { uint id, scope; long long stamp, latency; int type, result; union { uint small; u64 big; } value; } Field;
int nvmlDeviceGetFieldValues(Device *d, int n, Field *fields) {
    NEED(d, 1);
    for (Field *f = fields; f < fields + n; f++) {
        f->result = OK, f->type = 3, f->value.big = ~0ULL;
        if (f->id == 186) f->type = 1, f->value.small = d->kind->watts * 1000 * wander(d->index);
        else if (f->id == 197 || f->id == 198) f->value.big = now() * (f->id == 197 ? 1e6 : 2e6);
        else if ((f->id == 138 || f->id == 139) && IS(d, "a100")) f->value.big = now() * (f->scope == ~0U ? 12e3 : 1e3);
        else f->result = unsupported(f->id == 138 ? "field 138" : "another field");
    }
    return OK;
}

typedef struct { double t; int instance; } GpmSample;
typedef struct { uint id; int result; double value; char *names[3]; } GpmMetric;
typedef struct { uint version, count; GpmSample *older, *newer; GpmMetric metrics[]; } GpmQuery;
int nvmlGpmQueryDeviceSupport(Device *d, uint out[2]) { NEED(d, 1); out[1] = d->kind->gpm; return OK; }
int nvmlGpmSampleAlloc(GpmSample **out) { *out = calloc(1, sizeof **out); return OK; }
int nvmlGpmSampleFree(GpmSample *sample) { free(sample); return OK; }
int nvmlGpmSampleGet(Device *d, GpmSample *out) { NEED(d, d->kind->gpm); *out = (GpmSample){now(), 0}; return OK; }
int nvmlGpmMigSampleGet(Device *d, uint instance, GpmSample *out) { *out = (GpmSample){now(), instance}; return OK; }

int nvmlGpmMetricsGet(GpmQuery *query) {
    if (query->version != 1 || !query->older->t || query->newer->t - query->older->t <= 0.1) return INVALID;
    int computing = query->newer->instance == 1;
    for (GpmMetric *m = query->metrics; m < query->metrics + query->count; m++) {
        m->result = OK;
        switch (m->id) {
        case 2: m->value = query->newer->instance == 2 ? 0 : (int)(62 * wander(0)); break;
        case 5: m->value = computing ? 71 : 3; break;
        case 10: m->value = computing ? 12 : 58; break;
        case 12: m->value = NAN; break;
        case 13: m->value = 5; break;
        case 20: case 21: m->value = 100; break;
        default: m->result = UNSUPPORTED, m->value = 1e9;
        }
    }
    return OK;
}
#endif

/* What nvitop asks for besides, so that the two can be compared. */
#define GIVES(call, value) int nvmlDeviceGet##call(Device *d, uint *out) { *out = value; return OK; }
#define LACKS(call) int nvmlDeviceGet##call(Device *d) { return UNSUPPORTED; }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = 13000; return OK; }
int nvmlDeviceGetPcieThroughput(Device *d, int counter, uint *out) { *out = 1000; return OK; }
int nvmlDeviceGetCudaComputeCapability(Device *d, int *major, int *minor) {
    int capability = d->kind->capability ? d->kind->capability : 90;
    *major = capability / 10, *minor = capability % 10;
    return OK;
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *d, uint *size) { *size = 0; return OK; }
GIVES(Index, d->index) GIVES(PowerManagementLimit, d->kind->limit_watts * 1000) GIVES(PerformanceState, 0)
GIVES(PersistenceMode, 1) GIVES(ComputeMode, 0) GIVES(DisplayActive, 0) GIVES(DisplayMode, 0)
LACKS(FanSpeed) LACKS(EncoderUtilization) LACKS(DecoderUtilization) LACKS(TotalEccErrors) LACKS(DriverModel_v2)
int nvmlDeviceIsMigDeviceHandle(Device *d, uint *out) { *out = d->slice > 0; return OK; }
