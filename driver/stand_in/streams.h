// Streams and events. Work waits until something that depends on it is waited for, so a missing order shows.

struct Work;
using Pending = std::shared_ptr<Work>;
using Action = std::function<CUresult()>;

struct Work {
    std::vector<Pending> after;
    Action action;
    bool done = false;
};

struct Capture {
    CUstreamCaptureMode mode;
    const void *thread = &stack;
    bool invalidated = false;
    std::vector<Action> actions;
};

struct Stream : Object {
    bool blocking = true;
    int queued = 0;
    Pending last;
    std::shared_ptr<Capture> capture;
    bool began_capture = false;
    size_t unjoined = 0;  // Captured actions that no other stream has waited for.
};

struct Event : Object {
    bool timed = true;
    Pending work;
    long time = 0;
    std::weak_ptr<Capture> capture;
    std::weak_ptr<Stream> stream;
    size_t covers = 0;
};

static auto &streams = *new std::vector<std::shared_ptr<Stream>>;
static long actions_run;  // The stand-in's clock.
static thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static CUresult finish(Pending target) {
    for (std::vector<Pending> todo{target}; !todo.empty();) {
        Pending work = todo.back();
        if (work && !work->after.empty()) {
            todo.push_back(work->after.back());
            work->after.pop_back();
            continue;
        }
        todo.pop_back();
        if (work && !std::exchange(work->done, true) && work->action && !stand_in.sticky) {
            actions_run++;
            stand_in.sticky = std::exchange(work->action, nullptr)();
        }
    }
    return CUresult(stand_in.sticky);
}

static bool is_legacy(CUstream handle) { return !handle || handle == CU_STREAM_LEGACY; }

static std::shared_ptr<Stream> find_stream(CUstream handle) {
    static std::shared_ptr<Stream> legacy[MAX_GPUS];
    static thread_local std::shared_ptr<Stream> own[MAX_GPUS];
    if (!is_legacy(handle) && handle != CU_STREAM_PER_THREAD) return find<Stream>(handle);
    auto &stream = (is_legacy(handle) ? legacy : own)[gpu_of(current())];
    if (!stream) streams.push_back(stream = std::make_shared<Stream>());
    return stream;
}

#define ON_STREAM(handle)              \
    IN_CONTEXT();                      \
    auto stream = find_stream(handle); \
    REQUIRE(stream && stream->context == current(), INVALID_HANDLE)

// Whether any capture of the chosen streams was under way. It is now invalid.
template <class Chosen> static bool breaks_capture(Chosen chosen) {
    bool broken = false;
    for (auto &stream : streams)
        if (stream->capture && chosen(*stream)) broken = stream->capture->invalidated = true;
    return broken;
}

// For the calls that the manual names potentially unsafe.
static CUresult outside_capture() {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
    auto forbids = [](Stream &stream) {
        auto &capture = *stream.capture;
        if (capture.thread == &stack) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    };
    REQUIRE(!breaks_capture(forbids), STREAM_CAPTURE_UNSUPPORTED);
    return CUDA_SUCCESS;
}

static CUresult enqueue(const std::shared_ptr<Stream> &stream, Action action, Pending also = nullptr) {
    if (stream->capture) {
        REQUIRE(!stream->capture->invalidated, STREAM_CAPTURE_INVALIDATED);
        if (action) stream->capture->actions.push_back(action), stream->unjoined++;
        return CUDA_SUCCESS;
    }
    auto legacy = find_stream(nullptr);
    auto waits_for_legacy = [](Stream &other) { return other.blocking && other.context == current(); };
    REQUIRE(stream != legacy || !breaks_capture(waits_for_legacy), STREAM_CAPTURE_IMPLICIT);
    if (stand_in.idle) return CUDA_SUCCESS;
    auto work = std::make_shared<Work>(Work{{stream->last, also}, action});
    for (auto &other : streams)
        if (stream == legacy ? waits_for_legacy(*other) : stream->blocking && other == legacy)
            work->after.push_back(other->last);
    stream->last = work;
    if (++stream->queued % 1024 == 0) finish(work);  // A real queue has an end, too.
    return CUDA_SUCCESS;
}

// The first question finds work under way, and the second finds it done.
static CUresult poll(const Pending &work) {
    bool done = !work || work->done;
    TRY(finish(work));
    return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuCtxSynchronize() {
    IN_CONTEXT();
    REQUIRE(!breaks_capture([](Stream &stream) { return stream.context == current(); }), STREAM_CAPTURE_UNSUPPORTED);
    for (size_t i = streams.size(); i--;) {
        if (streams[i]->context == current()) finish(streams[i]->last);
        if (streams[i].use_count() == 1 && streams[i]->context == current()) streams.erase(streams.begin() + long(i));
    }
    return CUresult(stand_in.sticky);
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    streams.push_back(create<Stream>(handle));
    streams.back()->blocking = !flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    IN_CONTEXT();
    *least = *greatest = 0;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int) { return cuStreamCreate(handle, flags); }

CUresult cuStreamDestroy(CUstream handle) {
    IN_CONTEXT();
    FIND(Stream, stream, handle);
    return destroy(handle);
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
    ON_STREAM(handle);
    *context = stream->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
    ON_STREAM(handle);
    REQUIRE(!breaks_capture([&](Stream &other) { return &other == stream.get(); }), STREAM_CAPTURE_UNSUPPORTED);
    TRY(enqueue(stream, nullptr));
    return finish(stream->last);
}

CUresult cuStreamQuery(CUstream handle) {
    ON_STREAM(handle);
    REQUIRE(!breaks_capture([&](Stream &other) { return &other == stream.get(); }), STREAM_CAPTURE_UNSUPPORTED);
    return poll(stream->last);
}

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), INVALID_VALUE);
    create<Event>(handle)->timed = !(flags & CU_EVENT_DISABLE_TIMING);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) {
    IN_CONTEXT();
    FIND(Event, event, handle);
    return destroy(handle);
}

CUresult cuEventRecord(CUevent handle, CUstream on) {
    ON_STREAM(on);
    FIND(Event, event, handle);
    event->capture = stream->capture, event->stream = stream, event->covers = stream->unjoined;
    TRY(enqueue(stream, stream->capture ? Action() : [event] { return event->time = actions_run, CUDA_SUCCESS; }));
    event->work = stream->capture ? nullptr : stream->last;
    return CUDA_SUCCESS;
}

// The event may be of another context.
CUresult cuStreamWaitEvent(CUstream on, CUevent handle, unsigned flags) {
    ON_STREAM(on);
    auto event = find<Event>(handle);
    REQUIRE(event, INVALID_HANDLE);
    REQUIRE(!flags, INVALID_VALUE);
    auto capture = event->capture.lock();
    if (!capture) {
        bool crosses = event->work && breaks_capture([&](Stream &other) { return &other == stream.get(); });
        REQUIRE(!crosses, STREAM_CAPTURE_ISOLATION);
        return enqueue(stream, nullptr, event->work);
    }
    REQUIRE(!is_legacy(on), STREAM_CAPTURE_IMPLICIT);
    REQUIRE(!stream->capture || stream->capture == capture, STREAM_CAPTURE_MERGE);
    stream->capture = capture;
    auto source = event->stream.lock();
    if (source && source != stream && !source->began_capture) {
        size_t joined = std::min(event->covers, source->unjoined);
        source->unjoined -= joined, stream->unjoined += joined;
    }
    return CUDA_SUCCESS;
}

#define FIND_UNCAPTURED(event, handle)          \
    FIND(Event, event, handle);                 \
    if (auto capture = event->capture.lock()) { \
        capture->invalidated = true;            \
        return CUDA_ERROR_CAPTURED_EVENT;       \
    }                                           \
    TRY(outside_capture())

CUresult cuEventSynchronize(CUevent handle) {
    IN_CONTEXT();
    FIND_UNCAPTURED(event, handle);
    return finish(event->work);
}

CUresult cuEventQuery(CUevent handle) {
    IN_CONTEXT();
    FIND_UNCAPTURED(event, handle);
    return poll(event->work);
}

// Each action counts as a millisecond.
static CUresult elapsed(float *milliseconds, CUevent first, CUevent second) {
    FIND_UNCAPTURED(start, first);
    FIND_UNCAPTURED(end, second);
    REQUIRE(start->timed && end->timed && start->work && end->work, INVALID_HANDLE);
    REQUIRE(start->work->done && end->work->done, NOT_READY);
    *milliseconds = float(end->time - start->time - 1);
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT();
    SINCE(12080);
    return elapsed(milliseconds, start, end);
}

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    IN_CONTEXT();
    return elapsed(milliseconds, start, end);
}
