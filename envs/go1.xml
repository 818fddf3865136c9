<!-- A light model of Unitree's Go1, in which only the feet and the knees touch the floor.
     Its sizes, masses and limits are those of MuJoCo Menagerie's unitree_go1 (BSD-3-Clause),
     which derives from Unitree's own description. -->
<mujoco model="go1">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>

  <default>
    <joint armature="0.01" damping="0.5" axis="0 1 0"/>
    <position kp="35" forcerange="-23.7 23.7"/>
    <geom contype="0" conaffinity="0" rgba="0.75 0.77 0.8 1"/>
    <default class="abduction">
      <joint axis="1 0 0" range="-0.863 0.863"/>
    </default>
    <default class="hip">
      <joint range="-0.686 4.501"/>
    </default>
    <default class="knee">
      <joint range="-2.818 -0.888"/>
      <position forcerange="-35.55 35.55"/>
    </default>
    <default class="motor">
      <geom type="cylinder" size="0.042"/>
    </default>
    <default class="link">
      <geom type="capsule" fromto="0 0 0 0 0 -0.213"/>
    </default>
    <default class="touching">
      <geom contype="1" priority="1" friction="0.8" solref="0.01 1" rgba="0.15 0.15 0.15 1"/>
    </default>
  </default>

  <asset>
    <texture type="skybox" builtin="gradient" rgb1="1 1 1" rgb2="0.7 0.8 0.9" width="32" height="32"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.3 0.4 0.5" rgb2="0.4 0.5 0.6" width="64" height="64"/>
    <material name="tiles" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>

  <worldbody>
    <light directional="true" dir="0 0.3 -1"/>
    <geom name="floor" type="plane" size="0 0 0.1" conaffinity="1" material="tiles" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.45">
      <freejoint/>
      <inertial pos="0.0223 0 0" mass="5.204" diaginertia="0.0168 0.063 0.0717"/>
      <geom type="box" size="0.17 0.047 0.055"/>
      <geom type="box" size="0.045 0.04 0.04" pos="0.23 0 0.015"/>
      <site name="imu"/>
      <body name="FR_hip" pos="0.1881 -0.04675 0">
        <inertial pos="0 0 0" mass="0.68" diaginertia="0.0005 0.0007 0.0004"/>
        <joint name="FR_abduction" class="abduction"/>
        <geom class="motor" fromto="0 0 0 0 -0.06 0"/>
        <body name="FR_thigh" pos="0 -0.08 0">
          <inertial pos="-0.003 0.019 -0.0305" mass="1.009" diaginertia="0.0047 0.0047 0.0007"/>
          <joint name="FR_hip" class="hip"/>
          <geom class="link" size="0.018"/>
          <body name="FR_calf" pos="0 0 -0.213">
            <inertial pos="0 0 -0.146" mass="0.196" diaginertia="0.0015 0.0015 0.00004"/>
            <joint name="FR_knee" class="knee"/>
            <geom class="link" size="0.01"/>
            <geom name="FR_kneecap" class="touching" size="0.02"/>
            <geom name="FR_foot" class="touching" size="0.023" pos="0 0 -0.213"/>
          </body>
        </body>
      </body>
      <body name="FL_hip" pos="0.1881 0.04675 0">
        <inertial pos="0 0 0" mass="0.68" diaginertia="0.0005 0.0007 0.0004"/>
        <joint name="FL_abduction" class="abduction"/>
        <geom class="motor" fromto="0 0 0 0 0.06 0"/>
        <body name="FL_thigh" pos="0 0.08 0">
          <inertial pos="-0.003 -0.019 -0.0305" mass="1.009" diaginertia="0.0047 0.0047 0.0007"/>
          <joint name="FL_hip" class="hip"/>
          <geom class="link" size="0.018"/>
          <body name="FL_calf" pos="0 0 -0.213">
            <inertial pos="0 0 -0.146" mass="0.196" diaginertia="0.0015 0.0015 0.00004"/>
            <joint name="FL_knee" class="knee"/>
            <geom class="link" size="0.01"/>
            <geom name="FL_kneecap" class="touching" size="0.02"/>
            <geom name="FL_foot" class="touching" size="0.023" pos="0 0 -0.213"/>
          </body>
        </body>
      </body>
      <body name="RR_hip" pos="-0.1881 -0.04675 0">
        <inertial pos="0 0 0" mass="0.68" diaginertia="0.0005 0.0007 0.0004"/>
        <joint name="RR_abduction" class="abduction"/>
        <geom class="motor" fromto="0 0 0 0 -0.06 0"/>
        <body name="RR_thigh" pos="0 -0.08 0">
          <inertial pos="-0.003 0.019 -0.0305" mass="1.009" diaginertia="0.0047 0.0047 0.0007"/>
          <joint name="RR_hip" class="hip"/>
          <geom class="link" size="0.018"/>
          <body name="RR_calf" pos="0 0 -0.213">
            <inertial pos="0 0 -0.146" mass="0.196" diaginertia="0.0015 0.0015 0.00004"/>
            <joint name="RR_knee" class="knee"/>
            <geom class="link" size="0.01"/>
            <geom name="RR_kneecap" class="touching" size="0.02"/>
            <geom name="RR_foot" class="touching" size="0.023" pos="0 0 -0.213"/>
          </body>
        </body>
      </body>
      <body name="RL_hip" pos="-0.1881 0.04675 0">
        <inertial pos="0 0 0" mass="0.68" diaginertia="0.0005 0.0007 0.0004"/>
        <joint name="RL_abduction" class="abduction"/>
        <geom class="motor" fromto="0 0 0 0 0.06 0"/>
        <body name="RL_thigh" pos="0 0.08 0">
          <inertial pos="-0.003 -0.019 -0.0305" mass="1.009" diaginertia="0.0047 0.0047 0.0007"/>
          <joint name="RL_hip" class="hip"/>
          <geom class="link" size="0.018"/>
          <body name="RL_calf" pos="0 0 -0.213">
            <inertial pos="0 0 -0.146" mass="0.196" diaginertia="0.0015 0.0015 0.00004"/>
            <joint name="RL_knee" class="knee"/>
            <geom class="link" size="0.01"/>
            <geom name="RL_kneecap" class="touching" size="0.02"/>
            <geom name="RL_foot" class="touching" size="0.023" pos="0 0 -0.213"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position name="FR_abduction" joint="FR_abduction" class="abduction"/>
    <position name="FR_hip" joint="FR_hip" class="hip"/>
    <position name="FR_knee" joint="FR_knee" class="knee"/>
    <position name="FL_abduction" joint="FL_abduction" class="abduction"/>
    <position name="FL_hip" joint="FL_hip" class="hip"/>
    <position name="FL_knee" joint="FL_knee" class="knee"/>
    <position name="RR_abduction" joint="RR_abduction" class="abduction"/>
    <position name="RR_hip" joint="RR_hip" class="hip"/>
    <position name="RR_knee" joint="RR_knee" class="knee"/>
    <position name="RL_abduction" joint="RL_abduction" class="abduction"/>
    <position name="RL_hip" joint="RL_hip" class="hip"/>
    <position name="RL_knee" joint="RL_knee" class="knee"/>
  </actuator>

  <!-- These serve the reward and the critic. The policy sees none of them. -->
  <sensor>
    <velocimeter site="imu"/>
    <framepos objtype="geom" objname="FR_foot"/>
    <framepos objtype="geom" objname="FL_foot"/>
    <framepos objtype="geom" objname="RR_foot"/>
    <framepos objtype="geom" objname="RL_foot"/>
    <framelinvel objtype="geom" objname="FR_foot"/>
    <framelinvel objtype="geom" objname="FL_foot"/>
    <framelinvel objtype="geom" objname="RR_foot"/>
    <framelinvel objtype="geom" objname="RL_foot"/>
  </sensor>

  <keyframe>
    <key name="home" qpos="0 0 0.285 1 0 0 0 0 0.9 -1.8 0 0.9 -1.8 0 0.9 -1.8 0 0.9 -1.8"
         ctrl="0 0.9 -1.8 0 0.9 -1.8 0 0.9 -1.8 0 0.9 -1.8"/>
  </keyframe>
</mujoco>
