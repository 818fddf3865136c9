<mujoco model="throw">
  <option timestep="0.005" integrator="implicitfast" cone="elliptic"/>
  <asset>
    <texture type="skybox" builtin="flat" rgb1="0.5 0.5 0.55" rgb2="0.5 0.5 0.55" width="8" height="8"/>
  </asset>
  <worldbody>
    <light pos="1 -1 3" dir="0 0.3 -1" directional="true"/>
    <!-- The ground has priority, so its friction alone counts. -->
    <geom name="ice" type="box" pos="0 0 -0.05" size="0.5 0.25 0.05" priority="1" condim="1"
          rgba="0.75 0.9 1 1"/>
    <!-- It lies a little lower, so that the puck does not hit its edge. -->
    <geom name="mat" type="box" pos="10.5 0 -0.051" size="10 0.25 0.05" priority="1"
          friction="0.3" rgba="0.3 0.5 0.3 1"/>
    <geom name="sleeve" type="cylinder" fromto="-0.5 0 0.05 -0.12 0 0.05" size="0.035"
          contype="0" conaffinity="0" rgba="0.3 0.3 0.35 1"/>
    <body name="arm" pos="-0.07 0 0.05">
      <joint name="reach" type="slide" axis="1 0 0" range="0 0.3"/>
      <geom name="forearm" type="capsule" fromto="-0.38 0 0 -0.02 0 0" size="0.02" mass="0.5"
            contype="0" conaffinity="0" rgba="0.8 0.6 0.4 1"/>
      <geom name="hand" type="box" size="0.02 0.08 0.04" mass="0.3" condim="1"
            rgba="0.8 0.6 0.4 1"/>
    </body>
    <body name="puck" pos="0 0 0.05">
      <joint name="slide" type="slide" axis="1 0 0"/>
      <joint name="drop" type="slide" axis="0 0 1"/>
      <geom name="puck" type="sphere" size="0.05" mass="0.2" condim="1" rgba="1 0.75 0.1 1"/>
    </body>
  </worldbody>
  <actuator>
    <!-- No action is a medium throw, which saves learning to reach the puck at all. -->
    <general name="push" joint="reach" ctrlrange="-1 1" gainprm="15" biastype="affine"
             biasprm="12 0 0"/>
  </actuator>
</mujoco>
