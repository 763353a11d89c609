# Nav2 (Jazzy) for a differential-drive robot whose only sensor is esvo_py with occupancy:=true.
# ros2 launch nav2_bringup navigation_launch.py params_file:=THIS_FILE
# Change the two `robot_radius` and the limits of speed. What is not named here keeps Nav2's default.

bt_navigator:
  ros__parameters:
    global_frame: map
    robot_base_frame: base_link
    odom_topic: /esvo/odometry

controller_server:
  ros__parameters:
    odom_topic: /esvo/odometry
    controller_frequency: 20.0
    progress_checker_plugins: [progress_checker]
    progress_checker:
      plugin: nav2_controller::SimpleProgressChecker
    goal_checker_plugins: [goal_checker]
    goal_checker:
      plugin: nav2_controller::SimpleGoalChecker
    controller_plugins: [FollowPath]
    FollowPath:  # it faces the path before it drives, so the cameras see where the robot goes
      plugin: nav2_regulated_pure_pursuit_controller::RegulatedPurePursuitController
      desired_linear_vel: 0.5
      use_rotate_to_heading: true
      rotate_to_heading_min_angle: 0.5  # rad: within half of the cameras' view
      rotate_to_heading_angular_vel: 0.8
      allow_reversing: false
      transform_tolerance: 0.3

local_costmap:
  local_costmap:
    ros__parameters:
      global_frame: odom
      robot_base_frame: base_link
      robot_radius: 0.25
      rolling_window: true
      width: 6
      height: 6
      resolution: 0.05
      update_frequency: 10.0
      publish_frequency: 2.0
      plugins: [obstacle_layer, inflation_layer]
      obstacle_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        # The scan is cut to an obstacle's heights already. It lies at base_link's z, which drifts to either side of 0.
        min_obstacle_height: -100.0
        max_obstacle_height: 100.0
        observation_sources: scan
        scan:
          topic: /esvo/scan
          data_type: LaserScan
          min_obstacle_height: -100.0
          max_obstacle_height: 100.0
          marking: true
          clearing: true
          obstacle_max_range: 3.0  # for a baseline of 10 cm; it grows in proportion
          raytrace_max_range: 4.0
          observation_persistence: 0.2  # s: a walker's outline is not in every beam of every scan
          expected_update_rate: 0.5  # s: without a scan for this long, the costmap is not current
      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer
        inflation_radius: 0.6
        cost_scaling_factor: 3.0

global_costmap:
  global_costmap:
    ros__parameters:
      global_frame: map
      robot_base_frame: base_link
      robot_radius: 0.25
      # The grid starts as one cell and grows. A costmap of its size could hold neither the robot nor a goal beyond it.
      rolling_window: true
      width: 60
      height: 60
      resolution: 0.1
      track_unknown_space: true
      update_frequency: 1.0
      publish_frequency: 0.5
      initial_transform_timeout: 600.0  # s: with map:= there is no `map` frame until a place is recognised
      plugins: [static_layer, obstacle_layer, inflation_layer]
      static_layer:
        plugin: nav2_costmap_2d::StaticLayer
        map_topic: /esvo/occupancy  # or /map, from a map server with an earlier run's occupancy.yaml
        map_subscribe_transient_local: true
      obstacle_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        min_obstacle_height: -100.0
        max_obstacle_height: 100.0
        observation_sources: scan
        scan:
          topic: /esvo/scan
          data_type: LaserScan
          min_obstacle_height: -100.0
          max_obstacle_height: 100.0
          marking: true
          clearing: true
          obstacle_max_range: 3.0
          raytrace_max_range: 4.0
      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer
        inflation_radius: 0.6
        cost_scaling_factor: 3.0

planner_server:
  ros__parameters:
    planner_plugins: [GridBased]
    GridBased:
      plugin: nav2_navfn_planner::NavfnPlanner
      allow_unknown: true  # all is unknown until the robot has moved

smoother_server:
  ros__parameters:
    smoother_plugins: [simple_smoother]
    simple_smoother:
      plugin: nav2_smoother::SimpleSmoother

behavior_server:
  ros__parameters:
    local_frame: odom
    global_frame: map
    robot_base_frame: base_link
    transform_tolerance: 0.3
    max_rotational_vel: 0.8

velocity_smoother:
  ros__parameters:
    odom_topic: /esvo/odometry
    max_velocity: [0.5, 0.0, 0.8]
    min_velocity: [0.0, 0.0, -0.8]  # never backwards, where no camera looks

collision_monitor:
  ros__parameters:
    base_frame_id: base_link
    odom_frame_id: odom
    cmd_vel_in_topic: cmd_vel_smoothed
    cmd_vel_out_topic: cmd_vel
    transform_tolerance: 0.3
    source_timeout: 0.5  # s: the robot stops when the scans do
    polygons: [approach]
    approach:
      type: polygon
      action_type: approach
      footprint_topic: /local_costmap/published_footprint
      time_before_collision: 1.5
      min_points: 4
    observation_sources: [scan]
    scan:
      type: scan
      topic: /esvo/scan

docking_server:  # the launch file starts it, and it does not start without a type of dock
  ros__parameters:
    dock_plugins: [dock]
    dock:
      plugin: opennav_docking::SimpleChargingDock
