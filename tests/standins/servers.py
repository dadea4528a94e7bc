"""Stand-ins for inference servers and exporters, on the wire. No figure from them is a measurement."""

import gc
import json
import socket
import ssl
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

OWNERS = {
    "llama-server": "llamacpp",
    "vllm": "vllm",
    "sglang": "sglang",
    "tabbyapi": "tabbyAPI",
    "ollama": "library",
}
WORDS = ["Zwölf", " 猫", " a\u2028b", " 🦙", " sat", " on", " the", " mat"]


def event(data, end="\n", space=" "):
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return f"data:{space}{text}{end}{end}".encode()


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def usage(prompt, completion, **more):
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": completion, **more}}


def line(data):
    return json.dumps(data, ensure_ascii=False).encode() + b"\n"


def _vllm_script(body, prompt, words, finish, gap):
    """As vLLM 0.35.0: only a chat has a role, and the last token's chunk carries the finish reason."""
    options, is_chat = body.get("stream_options", {}), "prompt" not in body

    def counted(chunk, tokens):
        return event(chunk | (usage(prompt, tokens) if options.get("continuous_usage_stats") else {}))

    steps = [counted(delta(role="assistant", content=""), 0), 0.05] if is_chat else [0.05]
    for position, word in enumerate(words, 1):
        reason = finish if position == len(words) else None
        text = {"choices": [{"index": 0, "text": word, "finish_reason": reason}]}
        steps += [gap, counted(delta(reason, content=word) if is_chat else text, position)]
    tail = [0.1, event({"choices": []} | usage(prompt, len(words)))] if options else []
    return [*steps, *tail, event("[DONE]")]


def script(kind, body, gap=0.01, count=None, cached=0):
    """A whole reply in the server's dialect: bytes to send, and seconds to wait between them."""
    text = body.get("prompt") or " ".join(message["content"] for message in body["messages"])
    prompt = len(text.split()) + (1 if "prompt" in body else 5)
    limit = body.get("max_tokens") or body["options"]["num_predict"]
    count = min(count or limit, limit)
    words, finish = [WORDS[n % len(WORDS)] for n in range(count)], "length" if count == limit else "stop"
    if kind == "vllm":
        return _vllm_script(body, prompt, words, finish, gap)
    if kind == "ollama":
        parts = [
            line({"response": word} if "prompt" in body else {"message": {"content": word}}) for word in words
        ]
        last = {"done": True, "done_reason": finish, "prompt_eval_count": prompt, "eval_count": count}
        times = {"prompt_eval_duration": 50_000_000, "eval_duration": round((count - 1) * gap * 1e9)}
        return [0.05, *(step for part in parts for step in (gap, part)), line(last | times)]
    end = "\r\n" if kind == "tabbyapi" else "\n"
    steps = [
        event(delta(role="assistant", content=None if kind == "llama-server" else ""), end),
        f": ping{end}{end}".encode(),
        0.05,
    ]
    for position, word in enumerate(words, 1):
        chunk = {"choices": [{"text": word}]} if "prompt" in body else delta(content=word)
        running = body.get("stream_options", {}).get("continuous_usage_stats")
        steps += [gap, event(chunk | (usage(prompt, position) if running else {}), end)]
    last = {"choices": []} | usage(prompt, count)
    if kind == "llama-server":
        rates = {"prompt_per_second": (prompt - cached) / 0.05, "predicted_ms": (count - 1) * gap * 1000}
        last["timings"] = {
            "cache_n": cached,
            "prompt_n": prompt - cached,
            "prompt_ms": 50,
            "predicted_n": count,
            **rates,
        }
    if kind == "tabbyapi":
        last = delta(finish) | usage(
            prompt,
            count,
            prompt_time=0.05,
            prompt_tokens_per_sec="Indeterminate",
            completion_tokens_per_sec=1 / gap,
        )
    tail = [0.1, event(last, end)] if "stream_options" in body else []
    return [*steps, event(delta(finish), end), *tail, event("[DONE]", end)]


def _pages(kind, models):
    listing = {
        "data": [{"id": name, "owned_by": OWNERS.get(kind, "acme"), "max_model_len": 4096} for name in models]
    }
    own = {
        "llama-server": {"/props": {"build_info": "b1", "model_path": "/nowhere/m.gguf"}},
        "vllm": {"/version": {"version": "0.35.0"}},
        "sglang": {"/get_model_info": {"model_path": "acme/m"}, "/get_server_info": {"version": "1.0.1"}},
        "tabbyapi": {"/props": {}, "/v1/model": {"id": models[-1], "parameters": {"max_seq_len": 2048}}},
        "ollama": {
            "/": "Ollama is running",
            "/api/version": {"version": "0.24.0"},
            "/api/ps": {"models": [{"name": models[0]}]},
        },
    }
    return {} if kind == "openai" else {"/v1/models": listing} | own[kind]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def do_GET(self):
        server = self.server
        path = self.path if self.path in server.pages else urlparse(self.path).path
        size = int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(size)) if size else None
        server.asked.append((self.path, body, dict(self.headers)))
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.close_connection = True
        if server.key and self.headers.get("Authorization") != f"Bearer {server.key}":
            answer = (401, {"error": f"Wrong key: {self.headers.get('Authorization')}"})
        elif path in server.pages:
            answer = server.pages[path]() if callable(server.pages[path]) else server.pages[path]
        elif body and path in server.endpoints:
            answer = server.reply(body)
        else:
            answer = (404, {"detail": "Not Found"})
        with suppress(OSError):
            if isinstance(answer, list) and path in server.endpoints:
                self._stream(answer)
            else:
                self._whole(*(answer if isinstance(answer, tuple) else (200, answer)))

    do_POST = do_GET

    def _whole(self, status, content, headers=None):
        data = content.encode() if isinstance(content, str) else json.dumps(content).encode()
        self.send_response(status)
        kind = "text/plain" if isinstance(content, str) else "application/json"
        for name, value in {"Content-Type": kind, "Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, steps):
        """None among the steps cuts the connection. A wait may run long, but is never made up for."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for step in steps:
            if step is None:
                return
            if isinstance(step, bytes):
                self.server.sent.append((time.monotonic(), step))
                self.wfile.write(b"%x\r\n%s\r\n" % (len(step), step))
            else:
                time.sleep(step)
        self.wfile.write(b"0\r\n\r\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, kind="openai", models=("tiny",), port=0, certificate=None):
        super().__init__(("127.0.0.1", port), _Handler)
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate)
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.pages, self.asked, self.key = _pages(kind, models), [], None
        self.sent = []
        self.endpoints = (
            {"/api/chat", "/api/generate"}
            if kind == "ollama"
            else {"/v1/chat/completions", "/v1/completions"}
        )
        self.reply = lambda body: script(kind, body)
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    @property
    def generations(self):
        return [body for path, body, _ in self.asked if path in self.endpoints]

    @property
    def word_times(self):
        """When each word of a script really left, by a clock that all processes share."""
        return [t for t, step in self.sent if any(f'"{word}"'.encode() in step for word in WORDS)]

    def stop(self):
        self.shutdown()
        self.server_close()

    def __enter__(self):
        # With torch imported, a full collection would stop the server's threads for a quarter of a second.
        gc.freeze()
        return self

    def __exit__(self, *details):
        gc.unfreeze()
        self.stop()


def exporter_text(hosts, energy=1, first=0):
    """dcgm-exporter's default series, for hosts of eight GPUs."""
    lines = ["# HELP DCGM_FI_DEV_GPU_UTIL GPU utilization (in %).", "# TYPE DCGM_FI_DEV_GPU_UTIL gauge"]
    for host in range(first, first + hosts):
        for gpu in range(8):
            labels = (
                f'gpu="{gpu}",UUID="GPU-{host}-{gpu}",modelName="NVIDIA H100 80GB HBM3",Hostname="node{host}"'
            )
            values = {
                "DEV_GPU_UTIL": (host * 7 + gpu * 13) % 101, "DEV_FB_USED": 1024 * (gpu + 1),
                "DEV_FB_FREE": 81079 - 1024 * (gpu + 1), "DEV_FB_RESERVED": 480, "DEV_MEM_CLOCK": 2619,
                "DEV_POWER_USAGE": 100.5 + host * 8 + gpu, "DEV_GPU_TEMP": 40 + gpu, "DEV_XID_ERRORS": 0,
                "DEV_TOTAL_ENERGY_CONSUMPTION": energy, "PROF_GR_ENGINE_ACTIVE": 0.99,
                "PROF_PIPE_TENSOR_ACTIVE": gpu % 3 * 0.2, "PROF_DRAM_ACTIVE": gpu % 4 * 0.15,
            }  # fmt: skip
            lines += [f"DCGM_FI_{name}{{{labels}}} {value}" for name, value in values.items()]
    return "\n".join(lines) + "\n"
