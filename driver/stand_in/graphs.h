// Capturing streams into graphs, and launching those.

struct Graph : Object {
    std::vector<Action> actions;
};

struct GraphExec : Object {
    std::vector<Action> actions;
};

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    INITIALISED();
    REQUIRE(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    std::swap(*mode, thread_mode);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    ON_STREAM(handle);
    REQUIRE(!is_legacy(handle), STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    stream->capture = std::make_shared<Capture>(Capture{mode});
    stream->began_capture = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
    ON_STREAM(handle);
    for (auto &other : streams)
        REQUIRE(!is_legacy(handle) || !other->capture || !other->blocking, STREAM_CAPTURE_IMPLICIT);
    *status = !stream->capture               ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                             : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    ON_STREAM(handle);
    auto capture = stream->capture;
    REQUIRE(capture, ILLEGAL_STATE);
    REQUIRE(stream->began_capture, STREAM_CAPTURE_UNMATCHED);
    REQUIRE(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == &stack, STREAM_CAPTURE_WRONG_THREAD);
    bool joined = true;
    for (auto &other : streams)
        if (other->capture == capture) {
            joined &= other == stream || !other->unjoined;
            other->capture = nullptr, other->began_capture = false, other->unjoined = 0;
        }
    *graph = nullptr;
    REQUIRE(!capture->invalidated, STREAM_CAPTURE_INVALIDATED);
    REQUIRE(joined, STREAM_CAPTURE_UNJOINED);
    create<Graph>(graph)->actions = capture->actions;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) {
    IN_CONTEXT();
    FIND(Graph, graph, handle);
    return destroy(handle);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph handle, unsigned long long flags) {
    IN_CONTEXT();
    FIND(Graph, graph, handle);
    REQUIRE(!flags, INVALID_VALUE);
    create<GraphExec>(executable)->actions = graph->actions;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
    IN_CONTEXT();
    FIND(GraphExec, executable, handle);
    return destroy(handle);
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream on) {
    ON_STREAM(on);
    FIND(GraphExec, executable, handle);
    REQUIRE(!breaks_capture([&](Stream &other) { return &other == stream.get(); }), STREAM_CAPTURE_UNSUPPORTED);
    return enqueue(stream, [executable] {
        for (auto &action : executable->actions) TRY(action());
        return CUDA_SUCCESS;
    });
}
