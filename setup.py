"""Builds esvo_py with pip or, as an ament_python package, with colcon."""

from glob import glob

from setuptools import find_packages, setup

ROS_MESSAGES = ["sensor-msgs", "geometry-msgs", "nav-msgs", "diagnostic-msgs", "std-srvs"]
# For the tests, which build the message packages that have no wheel.
MESSAGE_GENERATORS = [
    "ament-cmake==2.7.3",
    "ament-cmake-include-directories==2.7.3",
    "ament-cmake-ros-core==0.14.5",
    "ament-package==0.17.2",
    "rosidl-core-generators==0.3.1",
    "rosidl-default-generators==1.7.1",
]
NODES = ["time_surface", "tracking", "mapping", "slam", "player", "all"]
HAS_WHEELS = "sys_platform == 'linux' and platform_machine == 'x86_64' and python_version < '3.14'"

setup(
    name="esvo_py",
    version="0.2.0",
    description="Real-time stereo visual odometry and mapping for event cameras",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["esvo_py*"]),
    package_data={"esvo_py": ["py.typed", "*/*.xml", "*/*.html", "depth/learned/*.onnx"]},
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/esvo_py"]),
        ("share/esvo_py", ["package.xml"]),
        ("share/esvo_py/launch", glob("launch/*.launch.py")),
        ("share/esvo_py/config", glob("config/*")),
    ],
    install_requires=[
        "backports.zstd; python_version < '3.14'",
        "coverage>=7.6.1",  # numba fails to import beside an older one, such as that which ROS brings to Ubuntu 24.04
        "h5py",
        "hdf5plugin",
        "lz4",
        "mcap>=1.2",
        "numba>=0.62",
        "numpy>=1.26",
        "onnxruntime>=1.17",
        "opencv-python-headless>=4.6",
        "plotly",
        "pyyaml",
        "rosbags>=0.11",
        "scikit-image",
        "scipy",
        "tqdm",
    ],
    extras_require={
        "ros": [
            f"ros-rclpy[fastrtps]==9.1.2; {HAS_WHEELS}",
            *(f"ros-{name}==5.5.1; {HAS_WHEELS}" for name in ROS_MESSAGES),
        ],
        "messages": ["catkin-pkg", "setuptools<80", *(f"ros-{name}; {HAS_WHEELS}" for name in MESSAGE_GENERATORS)],
        "rerun": ["rerun-sdk>=0.47"],
        "train": ["onnx>=1.16", "torch>=2.6,<2.14"],
        "test": ["hypothesis", "mypy", "onnx>=1.16", "pytest", "pytest-xdist", "ruff", "torch==2.13.0", "types-PyYAML"],
    },
    entry_points={
        "console_scripts": ["esvo = esvo_py.cli.main:main", *(f"{n}_node = esvo_py.ros.main:main" for n in NODES)]
    },
)
