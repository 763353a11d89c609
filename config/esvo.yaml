# Every parameter, at its default. Copy this file, change what you need, and pass it as config:=FILE.
# Arguments of the launch file take precedence over it.
/**:
  ros__parameters:
    # The algorithm. `esvo run --config` reads these too.
    mapper: block           # makes the depth images: block, rays, dense, cooperative, learned or mono
    model: ""               # a file from `esvo train`; empty takes the shipped one
    use_frames: true        # the learned mapper uses the cameras' grey frames, if there are any
    use_imu: true           # if there is one, and the calibration gives its mounting
    close_loops: true       # recognise places seen before, and remove the drift since
    occupancy: false        # build an occupancy map: a floor plan, a laser scan and a dense cloud
    events_per_slice: 4500  # most events kept per camera per 10 ms; a small sensor keeps fewer
    edge_points: 5000       # most map points in view at once
    map_points: 500000      # most points in the global cloud

    # Input and output, for `esvo run` too.
    # calibration: ""       # a file or folder; empty takes the recording's, or the camera_info topics
    # poses: ""             # map along a TUM file, or from a `static` rig; the nodes also take `odometry` and `tf`
    # map: ""               # the output folder of an earlier run: find the camera in its map
    # output: ""            # the folder for the results
    # save_depth: false     # add depth.h5 to them

    # The robot. Only the nodes know these.
    # map_frame: map
    # odom_frame: odom
    # base_frame: base_link
    # camera_frame: ""      # the left optical frame, if /tf_static has it; empty uses `mounting`
    # mounting: [0.0, 0.0, 0.0, 0.0, 0.0, 0.0]  # x, y, z (m), roll, pitch, yaw (rad); zeros look forward
    # publish_tf: true      # false where robot_localization publishes odom to base_link
    # publish_map_tf: true  # false where a localiser publishes map to odom
    # one_process: false    # true takes less memory
