<?xml version="1.0"?>
<note>A clock hangs in the mill. It loses a minute a day. The miller sets it by the church bell.</note>
