"""The first node: events, IMU and calibration in; slices, frames and the camera's static transforms out."""

import importlib
import time
from dataclasses import replace
from typing import Any

import numpy as np
from sensor_msgs.msg import CameraInfo, Image, Imu
from std_srvs.srv import Trigger

from esvo_py.data import IMU, LEFT, RIGHT, SLICE_US, Array, Finding
from esvo_py.errors import EsvoError, SettingsError
from esvo_py.io.calibration import load_rig, rig_from_camera_infos
from esvo_py.io.camchain import to_kalibr
from esvo_py.io.images import decode_grey
from esvo_py.io.messages import CLOUD_TYPE, EVENT_TYPES, decode_imu
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.rig import Rig
from esvo_py.ros import cdr
from esvo_py.ros.frames import Tree, mounted
from esvo_py.ros.intake import SIDES, Intake
from esvo_py.ros.node import ALL_LATCHED, LATCHED, EsvoNode, TFMessage, best_effort
from esvo_py.ros.polling import take
from esvo_py.ros.timing import Budget
from esvo_py.ros.wire import Parcel, Setup, unpack

SILENT_S = 0.5
EARLY_NS = 2_000_000  # before a slice closes, the packets that have gathered are decoded, so they add no latency


class TimeSurfaceNode(EsvoNode):
    """Finds the events' type from the topics. When it falls behind, it leaves out packets, evenly."""

    def __init__(self) -> None:
        super().__init__("time_surface")
        given = self.parameters
        calibration = None if given.recording else given.path("calibration")  # the player sends the one it has checked
        self._rig: Rig | None = load_rig(calibration) if calibration else None
        self._rig_source, self._resets = given.calibration, 0
        self._intake: Intake | None = None
        self._inboxes: dict[int, Any] = {}
        self._tree, self._budget = Tree(), Budget()
        self._heard_s, self._counted = [0.0, 0.0], (time.monotonic(), [0, 0])
        if TFMessage is None:
            if given.camera_frame:
                raise SettingsError("camera_frame is looked up in TF, but tf2_msgs is not installed; use mounting")
            self.get_logger().info("tf2_msgs is not installed, so no transforms are published")
        elif given.camera_frame:
            self.create_subscription(TFMessage, "/tf_static", lambda tf: self._tree.add(tf.transforms), ALL_LATCHED)

        self._static = TFMessage and self.create_publisher(TFMessage, "/tf_static", LATCHED)
        self._images = [self.create_publisher(Image, f"{side}/time_surface", 1) for side in SIDES]
        self._send_setup = self.internal_sender("setup", LATCHED)
        self._send_slice, self._send_frame = self.internal_sender("slices", 20), self.internal_sender("frames", 4)
        # Listening to camera_info would make a DAVIS's driver read out and send its frames.
        sides = () if given.calibration or given.recording else SIDES
        self._infos = [self.inbox(CameraInfo, f"{side}/camera_info", best_effort(1), raw=False) for side in sides]
        self._latest_infos: dict[int, CameraInfo] = {}
        self._player_rig, self._player_imu = self.internal_inbox("rig", LATCHED), self.internal_inbox("imu", 100)
        self._imu = self.inbox(Imu, "imu", best_effort(400)) if given.use_imu else None
        self._player_grey, sides = self.internal_inbox("grey", 8), SIDES if given.wants_grey else ()
        self._grey = [self.inbox(Image, f"{side}/image_raw", best_effort(4)) for side in sides]
        self.create_service(Trigger, "reset", self._reset)
        self.compile()

    def tick(self) -> None:
        try:
            if self._intake is None:
                self._set_up()
            for side in (LEFT, RIGHT):
                if self._intake and time.monotonic() - self._heard_s[side] > SILENT_S:
                    self._subscribe(self._intake, side)
        except EsvoError as error:
            self.complain("input", str(error))

    def work(self) -> None:
        if not (intake := self._intake):
            return
        began_s = time.monotonic()
        queues = {side: taken for side, inbox in self._inboxes.items() if (taken := take(inbox))}
        size = sum(len(raw) for queue in queues.values() for raw, _ in queue)
        waited_s = max(((time.time_ns() - queue[0][1]) / 1e9 for queue in queues.values()), default=0)
        stride = 1 if self.parameters.lockstep else self._budget.stride(size, waited_s)
        packets = []
        for side, queue in queues.items():
            self._heard_s[side], kept = began_s, queue[::-stride][::-1]
            packets += [(arrival_ns, side, raw) for raw, arrival_ns in kept]
            self.dropped["shed packets"] += len(queue) - len(kept)
        if stride > 1:
            self.complain("overload", "events come faster than they are handled; lower the cameras' event rate")

        sim_ns = self.get_clock().now().nanoseconds if self.get_parameter("use_sim_time").value else None
        for arrival_ns, side, raw in sorted(packets, key=lambda packet: packet[0]):
            try:
                intake.add(side, raw, arrival_ns, sim_ns)
            except EsvoError as error:
                self.dropped["unusable packets"] += 1
                self.complain("input", str(error))
        if all(self._heard_s):  # until then the samples wait in their queue, since nothing starts without a pair
            self._take_imu(intake)
        if self._grey:
            self._take_grey(intake)
        with self.timed():
            made = list(intake.advance())
        for piece, frame in made:
            if stride == 1 or len(piece.content.left):  # a slice emptied by shedding would pass for rest
                self._send_slice(replace(piece, resets=self._resets))
            if frame:
                self._publish(replace(frame, resets=self._resets))
        if packets:
            self._budget.spent(sum(len(raw) for *_, raw in packets), time.monotonic() - began_s)
        # A driver sends up to 1000 packets a second. Waking for each would cost more than decoding it.
        if 0 < (rest_ns := intake.slice_due_ns - EARLY_NS - time.time_ns()) < 1000 * SLICE_US:
            time.sleep(rest_ns / 1e9)

    def ready(self) -> bool:
        return len(self._inboxes) == 2

    def status(self) -> tuple[str, dict[str, Any], list[Finding]]:
        if not (intake := self._intake):
            given = self.parameters
            if self._rig:
                return f"the transform from {given.base_frame} to {given.camera_frame} in /tf_static", {}, []
            return "calibration: set the parameter, or publish left/camera_info and right/camera_info", {}, []
        now_s, (then_s, before) = time.monotonic(), self._counted
        counts = [intake.feeds[side].events if side in intake.feeds else 0 for side in (LEFT, RIGHT)]
        self._counted = now_s, counts
        values = {
            f"{SIDES[s]} events per second": round(max(counts[s] - before[s], 0) / (now_s - then_s)) for s in (0, 1)
        }
        missed = sum(feed.decoder.lost_packets for feed in intake.feeds.values())
        self.dropped["lost packets"] = max(missed - self.dropped["shed packets"], 0)
        silent = [name for name, heard_s in zip(SIDES, self._heard_s) if now_s - heard_s > SILENT_S]
        awaited = " and ".join(f"{name} events on {self.resolve_topic_name(f'{name}/events')}" for name in silent)
        return awaited, values, intake.surfaces.findings + ([] if silent else intake.offset_finding())

    def finish(self, results: ResultsWriter) -> None:
        results.note(stage_seconds={"surface": self.stage_seconds})
        if self._intake:
            results.note(dropped=self._intake.surfaces.dropped, hot_pixels=self._intake.surfaces.hot_pixels)
        if self._intake and not self.parameters.recording:
            results.note(clocks=self._intake.clock_summary)
        if self._rig and not self.parameters.recording:
            results.note(calibration={"source": self._rig_source, "given": to_kalibr(self._rig)})

    def _set_up(self) -> None:
        given = self.parameters
        for raw, _ in take(self._player_rig):
            self._rig = self._rig or unpack(raw)
        for side, inbox in enumerate(self._infos):
            self._latest_infos.update((side, info) for info, _ in take(inbox))
        if self._rig is None and len(self._latest_infos) == 2:
            self._rig = rig_from_camera_infos(self._latest_infos[LEFT], self._latest_infos[RIGHT])
            self._rig_source = "the camera_info topics"
            while self._infos:
                self.destroy_subscription(self._infos.pop())
        prefix = "_".join([*filter(None, self.get_namespace().split("/")), "left"])
        left, rect = given.camera_frame or f"{prefix}_optical", f"{prefix}_rect_optical"
        T_base_left = self._tree.lookup(given.base_frame, left) if given.camera_frame else mounted(given.mounting)
        if self._rig is None or T_base_left is None:
            return
        self._intake, self._rect_frame = Intake(self._rig, given.settings, self.dropped), rect
        self._send_setup(Setup(self._rig, T_base_left, given.map_frame, given.odom_frame, given.base_frame, left, rect))
        if self._static:
            edges = [(left, rect, self._rig.rectified.T_left_rect), (given.base_frame, left, T_base_left)]
            stamp_ns = self.get_clock().now().nanoseconds
            self._static.publish(cdr.transforms(stamp_ns, edges[:1] if given.camera_frame else edges))

    def _subscribe(self, intake: Intake, side: int) -> None:
        topic = f"{SIDES[side]}/events"
        offered = [publisher.topic_type for publisher in self.get_publishers_info_by_topic(topic)]
        if not offered or (side in intake.feeds and intake.feeds[side].type_name in offered):
            return
        type_name = next((name for name in offered if name in EVENT_TYPES), None)
        if type_name is None:
            raise SettingsError(f"{topic} has the type {offered[0]}; expected one of {', '.join(EVENT_TYPES)}")
        package, _, name = type_name.split("/")
        try:
            kind = getattr(importlib.import_module(f"{package}.msg"), name)
        except ImportError:
            raise SettingsError(f"{topic} has the type {type_name}; install {package} and source it") from None
        intake.attach(side, type_name)
        if side in self._inboxes:
            self.destroy_subscription(self._inboxes[side])
        # A third of a second of the player's packets, or of a driver's.
        self._inboxes[side] = self.inbox(kind, topic, best_effort(33 if type_name == CLOUD_TYPE else 330))
        # The player sends the right packet just after the left one, so one wake-up serves both.
        self.wakers = [inbox for at, inbox in self._inboxes.items() if at == RIGHT or type_name != CLOUD_TYPE]

    def _take_imu(self, intake: Intake) -> None:
        try:
            parts: list[tuple[Array, int]] = [(unpack(raw), arrival_ns) for raw, arrival_ns in take(self._player_imu)]
            parts += [(decode_imu(raw), arrival_ns) for raw, arrival_ns in take(self._imu)] if self._imu else []
        except EsvoError as error:
            self.complain("input", str(error))
            return
        if parts:
            intake.add_imu(np.frombuffer(bytearray().join(part.tobytes() for part, _ in parts), IMU), parts[-1][1])

    def _take_grey(self, intake: Intake) -> None:
        try:
            intake.surfaces.grey.add(frame for raw, _ in take(self._player_grey) for frame in unpack(raw))
            for side, inbox in enumerate(self._grey):
                for raw, _ in take(inbox):
                    intake.add_grey(decode_grey(raw, side))
        except EsvoError as error:
            self.complain("input", str(error))

    def _publish(self, frame: Parcel) -> None:
        self._send_frame(frame)
        for publisher, surface in zip(self._images, (frame.content.left, frame.content.right)):
            if publisher.get_subscription_count():
                publisher.publish(cdr.image(frame.stamp_ns, self._rect_frame, surface.view(np.uint8) ^ 128))

    def _reset(self, _: Any, response: Any) -> Any:
        if self._intake:
            self._intake.reset()
            self._resets += 1
        response.success, response.message = True, "the map is dropped; odometry goes on from its last pose"
        return response
