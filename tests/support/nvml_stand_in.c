/* A stand-in for libnvidia-ml.so.1. Its readings come from the file that NVML_STAND_IN names,
 * which nvml_stand_in.py writes: one "key value" a line, where "0.sm" is a key of GPU 0.
 * A value of "!N" fails with error N, and an absent key is "not supported". */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

typedef uint32_t u32;
typedef unsigned long long u64;
typedef uintptr_t Handle; /* the GPU's index plus 1; a MIG instance adds INSTANCE */

enum { OK, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_LIBRARY = 12, WRONG_VERSION = 25 };
enum { INSTANCE = 256, VALUE_SIZE = 4096, TX_BYTES_FIELD = 197, RX_BYTES_FIELD = 198 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char state[1 << 20];
static struct stat loaded;

static int reload(void) {
    const char *path = getenv("NVML_STAND_IN");
    struct stat now;
    if (!path || stat(path, &now)) return 0;
    if (now.st_ino == loaded.st_ino && !memcmp(&now.st_mtim, &loaded.st_mtim, sizeof now.st_mtim))
        return 1;
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    state[fread(state, 1, sizeof state - 1, file)] = 0;
    fclose(file);
    loaded = now;
    return 1;
}

static int find(Handle gpu, const char *key, char *value) {
    char start[64];
    const char *part = gpu > INSTANCE ? "instance_" : "";
    if (gpu) snprintf(start, sizeof start, "\n%d.%s%s ", (int)(gpu % INSTANCE) - 1, part, key);
    else snprintf(start, sizeof start, "\n%s ", key);
    const char *line = strstr(state, start);
    if (!line) return NOT_SUPPORTED;
    line += strlen(start);
    snprintf(value, VALUE_SIZE, "%.*s", (int)strcspn(line, "\n"), line);
    return *value == '!' ? atoi(value + 1) : OK;
}

/* Every call comes through here, so every call can hang or fail. */
static int get(Handle gpu, const char *key, char *value) {
    pthread_mutex_lock(&lock);
    int present;
    while ((present = reload()) && find(0, "hang", value) == OK) usleep(10000);
    int result = present ? find(0, "error", value) : NO_LIBRARY;
    if (result == OK && gpu) result = find(gpu % INSTANCE, "error", value);
    if (result == OK) result = find(gpu, key, value);
    pthread_mutex_unlock(&lock);
    return result;
}

#define GET(gpu, key) \
    char value[VALUE_SIZE]; \
    int result = get(gpu, key, value); \
    if (result) return result

static int number(Handle gpu, const char *key, u32 *out) {
    GET(gpu, key);
    *out = strtoull(value, NULL, 10);
    return OK;
}

static int text(Handle gpu, const char *key, char *out, u32 size) {
    GET(gpu, key);
    return snprintf(out, size, "%s", value) < (int)size ? OK : TOO_SMALL;
}

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

const char *nvmlErrorString(int error) { return "error from the stand-in"; }
int open_sessions; /* for tests to read */
int nvmlInitWithFlags(u32 flags) { GET(0, "count"); open_sessions++; return OK; }
int nvmlShutdown(void) { open_sessions -= open_sessions > 0; return OK; }
int nvmlSystemGetDriverVersion(char *out, u32 size) { return text(0, "driver", out, size); }
int nvmlSystemGetCudaDriverVersion(u32 *out) { return number(0, "cuda", out); }
int nvmlDeviceGetCount_v2(u32 *out) { return number(0, "count", out); }
int nvmlDeviceGetName(Handle gpu, char *out, u32 size) { return text(gpu, "name", out, size); }
int nvmlDeviceGetUUID(Handle gpu, char *out, u32 size) { return text(gpu, "uuid", out, size); }

int nvmlDeviceGetHandleByIndex_v2(u32 index, Handle *out) {
    GET(index + 1, "name");
    *out = index + 1;
    return OK;
}

#define NUMBER(call, key) \
    int nvmlDeviceGet##call(Handle gpu, u32 *out) { return number(gpu, key, out); }

NUMBER(Index, "index")
NUMBER(CurrPcieLinkGeneration, "generation")
NUMBER(CurrPcieLinkWidth, "width")
NUMBER(MaxPcieLinkGeneration, "slot_generation")
NUMBER(MaxPcieLinkWidth, "own_width")
NUMBER(VirtualizationMode, "virtualization")
NUMBER(GpuMaxPcieLinkGeneration, "own_generation")
NUMBER(PcieReplayCounter, "replays")
NUMBER(MemoryBusWidth, "bus_bits")
NUMBER(PowerUsage, "power_mw")
NUMBER(EnforcedPowerLimit, "power_limit_mw")
NUMBER(PowerManagementLimit, "power_limit_mw")
NUMBER(PowerManagementDefaultLimit, "default_power_limit_mw")
NUMBER(MaxMigDeviceCount, "mig_slots")

/* One enabled feature. `featureEnabled` follows two texts of 128 bytes. */
int nvmlDeviceGetGridLicensableFeatures_v4(Handle gpu, u32 *out) {
    out[0] = out[1] = out[4 + 2 * 128 / sizeof(u32)] = 1;
    return number(gpu, "licensed", &out[3]);
}

/* nvitop, which the benchmark runs on this library, logs a traceback for each absent symbol. */
#define UNSUPPORTED(call) \
    int nvmlDeviceGet##call(void) { return NOT_SUPPORTED; }

UNSUPPORTED(ComputeMode)
UNSUPPORTED(DecoderUtilization)
UNSUPPORTED(DisplayActive)
UNSUPPORTED(DriverModel)
UNSUPPORTED(EncoderUtilization)
UNSUPPORTED(FanSpeed)
UNSUPPORTED(PerformanceState)
UNSUPPORTED(PersistenceMode)
UNSUPPORTED(TotalEccErrors)

int nvmlDeviceGetTemperature(Handle gpu, u32 sensor, u32 *out) {
    return number(gpu, "temperature", out);
}

int nvmlDeviceGetClockInfo(Handle gpu, u32 clock, u32 *out) {
    return number(gpu, clock == 2 ? "mem_mhz" : "sm_mhz", out);
}

int nvmlDeviceGetMaxClockInfo(Handle gpu, u32 clock, u32 *out) {
    return number(gpu, clock == 2 ? "max_mem_mhz" : "max_sm_mhz", out);
}

int nvmlDeviceGetCurrentClocksEventReasons(Handle gpu, u64 *out) {
    GET(gpu, "reasons");
    *out = strtoull(value, NULL, 10);
    return OK;
}

int nvmlDeviceGetUtilizationRates(Handle gpu, u32 out[2]) {
    int result = number(gpu, "sm", &out[0]);
    return result ? result : number(gpu, "mem", &out[1]);
}

int nvmlDeviceGetCudaComputeCapability(Handle gpu, int *major, int *minor) {
    GET(gpu, "capability");
    sscanf(value, "%d.%d", major, minor);
    return OK;
}

int nvmlDeviceGetMigMode(Handle gpu, u32 *current, u32 *pending) {
    GET(gpu, "mig_slots");
    *current = *pending = 1;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle gpu, u32 slot, Handle *out) {
    *out = gpu + INSTANCE;
    return slot == 1 ? OK : NOT_FOUND;
}

struct Pci { char old_id[16]; u32 domain, bus, device, device_id, subsystem_id; char id[32]; };

int nvmlDeviceGetPciInfo_v3(Handle gpu, struct Pci *out) {
    GET(gpu, "name");
    *out = (struct Pci){.domain = 0xf, .bus = gpu}; /* a domain where no real card is */
    snprintf(out->id, sizeof out->id, "%08X:%02X:00.0", out->domain, out->bus);
    return OK;
}

struct Memory { u32 version; u64 total, reserved, free, used; };

static int memory(Handle gpu, const char *key, struct Memory *out) {
    GET(gpu, key);
    sscanf(value, "%llu %llu %llu", &out->total, &out->reserved, &out->used);
    out->free = out->total - out->reserved - out->used;
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Handle gpu, struct Memory *out) {
    return out->version == 0x02000028 ? memory(gpu, "memory_v2", out) : WRONG_VERSION;
}

int nvmlDeviceGetMemoryInfo(Handle gpu, u64 out[3]) {
    struct Memory all = {0};
    int result = memory(gpu, "memory", &all);
    out[0] = all.total, out[1] = all.free, out[2] = all.used + all.reserved;
    return result;
}

int nvmlDeviceGetPcieThroughput(Handle gpu, u32 direction, u32 *out) {
    int result = number(gpu, direction ? "rx_kb" : "tx_kb", out);
    if (result == OK) usleep(20000); /* as the real call does */
    return result;
}

struct Field { u32 id, scope; int64_t stamp, latency; u32 type, result; u64 value; };

static int byte_counter(Handle gpu, struct Field *field) {
    static struct { double bytes, read_at; } counters[INSTANCE][2];
    int received = field->id == RX_BYTES_FIELD;
    if (!received && field->id != TX_BYTES_FIELD) return NOT_SUPPORTED;
    GET(gpu, received ? "rx_counted" : "tx_counted");
    pthread_mutex_lock(&lock);
    double now = seconds(CLOCK_MONOTONIC);
    __auto_type counter = &counters[gpu][received];
    if (counter->read_at) counter->bytes += atof(value) * (now - counter->read_at);
    counter->read_at = now;
    field->type = 1, field->value = (u32)(u64)counter->bytes;
    pthread_mutex_unlock(&lock);
    return OK;
}

int nvmlDeviceGetFieldValues(Handle gpu, int count, struct Field *fields) {
    GET(gpu, "name");
    for (int i = 0; i < count; i++) fields[i].result = byte_counter(gpu, &fields[i]);
    return OK;
}

/* A list is "pid:number pid:number ...". */
static int next_pair(char **list, u32 *pid, u64 *number) {
    int length = 0;
    int found = sscanf(*list, "%u:%llu%n", pid, number, &length) == 2;
    *list += length;
    return found;
}

struct Process { u32 pid; u64 bytes; u32 gpu_instance, compute_instance; };

static int processes(Handle gpu, const char *key, u32 *count, struct Process *out) {
    GET(gpu, key);
    u32 room = out ? *count : 0;
    struct Process next = {0, 0, -1, -1};
    *count = 0;
    for (char *list = value; next_pair(&list, &next.pid, &next.bytes); ++*count)
        if (*count < room) out[*count] = next;
    return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, u32 *count, struct Process *out) {
    return processes(gpu, "compute", count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Handle gpu, u32 *count, struct Process *out) {
    return processes(gpu, "graphics", count, out);
}

struct Share { u32 pid; u64 stamp; u32 sm, mem, encoder, decoder; };

int nvmlDeviceGetProcessUtilization(Handle gpu, struct Share *out, u32 *count, u64 since) {
    GET(gpu, "process_sm");
    u32 room = out ? *count : 0, pid;
    u64 sm;
    *count = 0;
    for (char *list = value; next_pair(&list, &pid, &sm); ++*count)
        if (*count < room) out[*count] = (struct Share){pid, seconds(CLOCK_REALTIME) * 1e6, sm};
    return !*count ? NOT_FOUND : *count > room ? TOO_SMALL : OK;
}
